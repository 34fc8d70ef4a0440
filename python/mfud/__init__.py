"""The client of mfud: tells the node's daemon what a training loop has done, and never gets in the loop's way."""

from mfud._measure import Measurement, measure
from mfud._tracker import Tracker

__all__ = ["Measurement", "Tracker", "measure"]

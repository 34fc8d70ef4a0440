"""Counts FLOPs by running transformers models, as the independent source of the expected values."""

"""The mfud client."""

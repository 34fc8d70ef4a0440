# Written by mfud. Python runs this file at start-up when its folder is on PYTHONPATH.

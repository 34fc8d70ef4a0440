//! Peak FLOP/s by device name and precision.

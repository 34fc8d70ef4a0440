//! Device counters.

//! Runs a training command with the client injected.

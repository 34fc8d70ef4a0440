//! `mfud run`: a command under supervision, with a daemon beside it.

pub mod daemon_process;
mod declared;
pub mod signal_probe;
pub mod supervisor;

use std::fmt::Display;
use std::io::Write;

/// A line on the standard error that mfud shares with the command. Unlike `eprintln!`, it survives a closed pipe.
pub fn say(message: impl Display) {
    _ = std::io::stderr().write_all(format!("mfud: {message}\n").as_bytes());
}

//! Says where a device's time went, from traces of PyTorch's profiler.
//!
//! `reader` keeps a few numbers of each event. `host` finds the operator that launched each kernel, and `steps` the
//! steps. `rank` adds up the device's work, `idle` explains its gaps and `peers` compares ranks. `findings` judges.

mod changes;
mod event;
mod findings;
mod host;
mod idle;
mod kernel_names;
mod operator_names;
mod peers;
mod picture;
mod products;
mod profile;
mod rank;
mod reader;
mod spans;
mod steps;
mod window;
mod work;

use std::io::{self, Read};

pub use changes::{Change, Changes};
pub use kernel_names::Class;
pub use picture::{Lane, Picture};
pub use profile::{Partition, Profile, RankProfile, Rate};

use crate::text::{self, Printable};

const MAX_TRACES: usize = 4096;
/// Of operators, launches and kernels in one trace, each of which takes about 50 bytes of memory.
const MAX_EVENTS: usize = 30_000_000;
const MAX_EVENT_BYTES: u64 = 64 << 20;
/// Of all the different names and shapes in one trace.
const MAX_NAME_BYTES: usize = 128 << 20;
/// Further traces have their totals, but no tables of kernels and no picture. The late rank always has them.
const MAX_DETAILED: usize = 8;

#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// The time of a step while no profiler runs.
    pub step_seconds: Option<f64>,
    /// How many steps each trace holds, in place of what its annotations say.
    pub steps: Option<u32>,
    /// The device's name, in place of the one in the trace.
    pub device: Option<&'a str>,
    /// FLOP/s, from a device's name and a precision such as `bf16`.
    pub peak: &'a dyn Fn(&str, &str) -> Option<f64>,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", Printable(file))]
pub struct ProfileError {
    file: String,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("{0}")]
    Unreadable(io::Error),
    #[error("the file is empty")]
    Empty,
    #[error("the trace is cut short; the profiler may still be writing it, or a copy was interrupted")]
    CutShort,
    #[error("the trace is damaged: {}", Printable(.0))]
    Damaged(String),
    #[error("this is no trace of PyTorch's profiler: {0}. Its `export_chrome_trace` writes one")]
    Foreign(&'static str),
    #[error("more than {} {what}", text::grouped(*limit))]
    TooLarge { limit: u64, what: &'static str },
}

/// Reads the traces one after another, plain or gzipped. Each comes with the name that messages call it by.
/// A trace that does not state its rank gets its place in the list.
pub fn profile<R: Read>(
    traces: impl IntoIterator<Item = (String, io::Result<R>)>,
    options: &Options,
) -> Result<Profile, ProfileError> {
    let mut ranks = Vec::new();
    for (file, opened) in traces {
        let read = match opened {
            _ if ranks.len() == MAX_TRACES => Err(Problem::TooLarge { limit: MAX_TRACES as u64, what: "traces" }),
            Ok(bytes) => reader::read(bytes),
            Err(error) => Err(Problem::Unreadable(error)),
        };
        match read {
            Ok(trace) => ranks.push(rank::measure(trace, file, ranks.len() as u32, options)),
            Err(problem) => return Err(ProfileError { file, problem }),
        }
    }
    ranks.sort_by_key(|rank| rank.profile.rank);
    let peers = peers::compare(&mut ranks);
    Ok(Profile::new(ranks, peers))
}

//! The accepted input, on disk, and the way back from there into a ledger.
//!
//! One life of a daemon is a *recording*, which is written as a series of *segments*, each a file of JSON lines.

mod configs;
mod folder;
mod memories;
mod player;
mod record;
mod recorder;
mod recovery;
mod replay;
mod requeue;
#[cfg(test)]
mod tests;
mod writer;

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use bytesize::ByteSize;
pub use folder::{Segment, first_line, is_header};
pub use player::{Origin, Player, ReplayObserver};
use recorder::SharedRecorder;
pub use replay::{Overrides, Replay};
use writer::Writer;

use crate::hub::{Hub, Service};

/// Start-up waits this long for baselines. Later ones still arrive.
const RECOVERY_PATIENCE: Duration = Duration::from_secs(1);
const SMALLEST_SIZE: ByteSize = ByteSize::kb(100);
/// Deleting a segment should cost a small part of the history.
const SEGMENTS_IN_A_FOLDER: u64 = 16;
const LARGEST_SEGMENT_BYTES: u64 = 16_000_000;

#[derive(clap::Args, Clone, Debug, PartialEq)]
#[group(id = "journal_options")]
#[command(next_help_heading = "Journal")]
pub struct Options {
    /// Keep the accepted input in this folder, for `mfud report` and for baselines that outlast the daemon
    #[arg(long, value_name = "DIR")]
    pub journal: Option<PathBuf>,

    /// The most that the journal's folder holds; beyond it the oldest files are deleted
    #[arg(long, value_name = "SIZE", default_value = "1GB", value_parser = parse_size)]
    pub journal_size: u64,

    /// Where `mfud run` keeps a folder for each launch, unless it was given a `--journal`.
    #[arg(skip)]
    pub launches: Option<PathBuf>,
}

pub fn start(options: &Options, hub: &Hub) -> anyhow::Result<Option<Service>> {
    let Options { journal: Some(folder), journal_size, launches } = options.clone() else {
        return Ok(None);
    };
    let hub = hub.clone();
    let segment_bytes = (journal_size / SEGMENTS_IN_A_FOLDER).min(LARGEST_SEGMENT_BYTES);
    let recorder = SharedRecorder::new(segment_bytes as usize);
    hub.health().add_sink(writer::SINK);
    hub.observe(recorder.clone());
    launches.map_or(Ok(()), |launches| requeue::start(launches, folder.clone(), hub.clone()))?;

    let (recovering, recovered) = mpsc::channel::<()>();
    let source = recorder.clone();
    // Even a look at the folder happens on this thread, since a network file system can hang.
    let thread = std::thread::Builder::new().name("journal".into()).spawn(move || {
        let mut writer = Writer::new(folder, journal_size, segment_bytes, hub.clone());
        writer.follow(recovery::start(writer.folder(), writer.host(), hub, recovering));
        writer.run(&source);
    })?;
    _ = recovered.recv_timeout(RECOVERY_PATIENCE);
    Ok(Some(Service::new(move |_| {
        recorder.close();
        _ = thread.join();
    })))
}

/// `500MB`, `2GiB`, or a number of bytes.
fn parse_size(text: &str) -> Result<u64, String> {
    let bytes = text.trim().parse().ok().filter(|size| *size >= SMALLEST_SIZE).map(|size: ByteSize| size.as_u64());
    bytes.ok_or_else(|| "expected a size of at least 100kB, such as 500MB or 2GiB".into())
}

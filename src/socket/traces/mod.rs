//! Has the ranks of a run trace a few steps, and passes their traces on to the `mfud profile` that asked.
//!
//! The command's connection runs a [`session`], and each rank opens a connection that is served as a [`relay`]. No trace
//! is kept or read here: a few pieces are under way at a time, and a slow reader slows the ranks' sending threads.

mod pace;
mod relay;
mod session;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, watch};

use crate::protocol::{TracePlan, TraceProgress, limits};

/// For one read or write, once data is due.
const SILENCE: Duration = Duration::from_secs(60);

/// The sessions under way, by run.
#[derive(Clone, Default)]
pub struct Traces(Arc<Mutex<HashMap<String, Meeting>>>);

/// What a rank's connection needs to take part in a session.
struct Meeting {
    id: u32,
    /// The ranks that have yet to connect, each with its user.
    awaited: BTreeMap<u32, u32>,
    progress: mpsc::Sender<TraceProgress>,
    /// Empty until all have answered.
    plans: watch::Receiver<BTreeMap<u32, TracePlan>>,
}

async fn write_line(to: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    tokio::time::timeout(SILENCE, to.write_all(&line)).await?
}

/// Empty at the end of the stream, and cut off where it is too long.
async fn read_line(from: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    from.take(limits::REQUEST_BYTES as u64).read_until(b'\n', &mut line).await?;
    Ok(line)
}

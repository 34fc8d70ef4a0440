//! The connection that a rank opens for one trace. To close it is to call the trace off.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};

use super::{SILENCE, Traces, read_line, write_line};
use crate::protocol::{TraceOutcome, TracePlan, TraceProgress, Tracer, limits};

const PART_BYTES: usize = 48 << 10;
const GONE: &str = "its process has ended";

impl Traces {
    /// A rank that no session waits for, as one that has read its order too late, is just hung up on.
    pub async fn relay(&self, stream: UnixStream, tracer: Tracer) {
        let (rank, user) = (tracer.rank, stream.peer_cred().ok().map(|peer| peer.uid()));
        let joined = self.0.lock().get_mut(&tracer.run).and_then(|meeting| {
            (meeting.id == tracer.id && meeting.awaited.get(&rank).copied() == user).then_some(())?;
            meeting.awaited.remove(&rank).map(|_| (meeting.progress.clone(), meeting.plans.clone()))
        });
        let Some((progress, plans)) = joined else { return };
        let outcome = tokio::select! {
            outcome = pass_on(stream, tracer, &progress, plans) => outcome,
            () = progress.closed() => return,
        };
        let last = match outcome {
            Ok(()) => TraceProgress::Sent { rank },
            Err(why) => TraceProgress::Untraced { rank, why: format!("{why:#}") },
        };
        _ = progress.send(last).await;
    }
}

async fn pass_on(
    stream: UnixStream,
    Tracer { rank, refusal, .. }: Tracer,
    progress: &mpsc::Sender<TraceProgress>,
    mut plans: watch::Receiver<BTreeMap<u32, TracePlan>>,
) -> anyhow::Result<()> {
    if let Some(refusal) = refusal {
        bail!(refusal);
    }
    progress.send(TraceProgress::Ready { rank }).await?;
    let mut stream = BufReader::new(stream);
    let plan = tokio::select! {
        plans = plans.wait_for(|plans| !plans.is_empty()) => plans?.get(&rank).copied(),
        _ = stream.fill_buf() => None,
    };
    if let Some(plan) = plan {
        _ = write_line(&mut stream, &plan).await;
    }
    let line = read_line(&mut stream).await.unwrap_or_default();
    match serde_json::from_slice(&line).ok().context(GONE)? {
        TraceOutcome::Untraced { why } => bail!(why),
        TraceOutcome::Traced { first_step, attached } => {
            progress.send(TraceProgress::Traced { rank, first_step, attached }).await?;
        }
    }
    let (mut part, mut bytes) = (vec![0; PART_BYTES], 0);
    loop {
        let read = tokio::time::timeout(SILENCE, stream.read(&mut part)).await;
        let count = read.ok().context("it stopped sending its trace")?.ok().context(GONE)?;
        if count == 0 {
            return Ok(());
        }
        bytes += count;
        ensure!(bytes <= limits::TRACE_BYTES, "its trace has more than 1 GiB when packed; ask for fewer --steps");
        progress.send(TraceProgress::Part { rank, data: BASE64_STANDARD.encode(&part[..count]) }).await?;
    }
}

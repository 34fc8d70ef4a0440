//! Writes one run: creates or resumes it, sends its rows and heartbeats, and finishes it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;
use tracing::info;

use super::api::{Api, Refused};
use super::history::HistoryEnd;
use super::queue::{BATCH, Phase, Queue, Standing};
use super::sibling;
use crate::text::Printable;

/// The longest silence. It is shorter where rows are sent more often than usual.
const HEARTBEAT: Duration = Duration::from_secs(30);
/// Ranks that went without `bye` may only be reconnecting, and a run that is marked as failed sets off W&B's alerts.
const RETURN_WITHIN: Duration = Duration::from_secs(10);

pub struct Writer {
    id: String,
    api: Arc<Api>,
    queue: Arc<Queue>,
    flush_every: Duration,
    known_lines: u64,
}

/// How a spell of writing ends.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    ExitCode(u8),
    /// The run is left running, for the next daemon or another node's.
    Open,
}

impl Writer {
    pub fn new(id: String, api: Arc<Api>, queue: Arc<Queue>, flush_every: Duration) -> Writer {
        Writer { id, api, queue, flush_every, known_lines: 0 }
    }

    pub async fn run(mut self) {
        while let Ok(phase) = self.write().await {
            if self.queue.release(&self.id, phase) {
                return;
            }
        }
        self.queue.abandon(&self.id);
    }

    /// Writes until the run ends or the daemon stops. Returns the phase that the run was in then.
    async fn write(&mut self) -> Result<Phase, Refused> {
        let found = self.api.find_run(&self.id).await?;
        if sibling::is_foreign(&found) {
            return Err(self.api.refuse(&format!("the run {} exists, and mfud did not create it", self.id)));
        }
        let mut described = self.standing()?.sibling;
        let mut variables = described.variables(found.is_null());
        variables["id"] = found["id"].clone();
        let stream = self.api.upsert(&self.id, variables).await?;
        let mut history = HistoryEnd::resume(&found, self.known_lines);
        info!("{}: written to the W&B run {}, from row {}", Printable(&described.run), self.id, history.lines);

        let mut pace = Pace::new(self.flush_every);
        loop {
            let standing = self.standing()?;
            if standing.sibling != described {
                described = standing.sibling;
                self.api.upsert(&self.id, described.variables(false)).await?;
                continue;
            }
            let now = Instant::now();
            let ending = ending(&standing, now);
            let rows_are_due = ending.is_some() || pace.rows_due(standing.rows).is_some_and(|due| due <= now);
            if !rows_are_due && now < pace.heartbeat {
                _ = tokio::time::timeout_at(pace.next_turn(&standing).into(), standing.news.notified()).await;
                continue;
            }
            let rows = if rows_are_due { self.queue.take(&self.id) } else { Vec::new() };
            let ending = if rows.len() < BATCH { ending } else { None };
            let mut body = json!({});
            if let Some(files) = history.append(&rows) {
                body["files"] = files;
            }
            if let Some(Ending::ExitCode(code)) = ending {
                (body["complete"], body["exitcode"]) = (true.into(), code.into());
            }
            if ending != Some(Ending::Open) || !rows.is_empty() {
                pace.note(rows_are_due, self.api.send(&stream, body).await?);
                self.queue.confirm(&self.id);
                self.known_lines = history.lines;
            }
            if ending.is_some() {
                return Ok(standing.phase);
            }
        }
    }

    /// Only this writer removes its run, so it is there.
    fn standing(&self) -> Result<Standing, Refused> {
        self.queue.standing(&self.id).ok_or(Refused)
    }
}

fn ending(standing: &Standing, now: Instant) -> Option<Ending> {
    match standing.phase {
        Phase::Finished => Some(Ending::ExitCode(0)),
        Phase::Lost(since) if standing.stopping || now >= since + RETURN_WITHIN => Some(Ending::ExitCode(1)),
        Phase::Moved => Some(Ending::Open),
        Phase::Live | Phase::Lost(_) => standing.stopping.then_some(Ending::Open),
    }
}

/// When the next request may go. As in the SDK, the first rows go at once.
struct Pace {
    flush_every: Duration,
    /// By the server's quota.
    allowed: Instant,
    flush: Instant,
    heartbeat: Instant,
}

impl Pace {
    fn new(flush_every: Duration) -> Pace {
        let now = Instant::now();
        let mut pace = Pace { flush_every, allowed: now, flush: now, heartbeat: now };
        pace.note(false, Duration::ZERO);
        pace
    }

    fn note(&mut self, sent_rows: bool, gap: Duration) {
        let now = Instant::now();
        self.allowed = now + gap;
        self.heartbeat = now + HEARTBEAT.min(2 * self.flush_every).max(gap);
        if sent_rows {
            self.flush = now + self.flush_every;
        }
    }

    /// A full batch does not wait for the next flush.
    fn rows_due(&self, rows: usize) -> Option<Instant> {
        (rows > 0).then(|| if rows < BATCH { self.flush.max(self.allowed) } else { self.allowed })
    }

    fn next_turn(&self, standing: &Standing) -> Instant {
        let given_up = if let Phase::Lost(since) = standing.phase { Some(since + RETURN_WITHIN) } else { None };
        self.rows_due(standing.rows).into_iter().chain(given_up).fold(self.heartbeat, Instant::min)
    }
}

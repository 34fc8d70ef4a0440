//! Answers recordings, one at a time and on another thread, since counting one can take a second.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::hub::{Hub, Outbox};
use crate::ledger::recording;
use crate::protocol::{Counted, Fault, Recording, Rejection, limits};
use crate::text::shortened;

/// What all recordings that wait for their turn may hold. Each counts as [`LEAST_BYTES`] or more.
const WAITING_BYTES: usize = 32 << 20;
const LEAST_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct Recordings {
    room: Arc<Semaphore>,
    turn: Arc<Semaphore>,
}

impl Default for Recordings {
    fn default() -> Self {
        Recordings { room: Semaphore::new(WAITING_BYTES).into(), turn: Semaphore::new(1).into() }
    }
}

impl Recordings {
    /// `bytes` is the length of the recording's line.
    pub fn answer(&self, recording: Box<Recording>, bytes: usize, hub: Hub, outbox: Outbox) {
        let room = self.room.clone().try_acquire_many_owned(bytes.max(LEAST_BYTES) as u32);
        let Ok(room) = room else {
            let rejection = Fault::Limit.because("too many recordings wait at once: together they may hold 32 MiB");
            return refuse(&recording, &rejection, &hub, &outbox);
        };
        let turn = self.turn.clone();
        tokio::spawn(async move {
            let turn = turn.acquire_owned().await;
            tokio::task::spawn_blocking(move || {
                match recording::count(&recording) {
                    Ok(counted) => outbox.send_counted(&counted),
                    Err(problem) => refuse(&recording, &Fault::Malformed.because(problem), &hub, &outbox),
                }
                drop((room, turn));
            });
        });
    }
}

/// The rank gets an answer all the same, so that it need not wait.
fn refuse(recording: &Recording, rejection: &Rejection, hub: &Hub, outbox: &Outbox) {
    hub.health().reject(rejection);
    outbox.send_error(rejection);
    let why = shortened(&rejection.message, limits::LABEL_BYTES);
    let kinds = recording.calls.iter().map(|call| (call.kind.clone(), why.clone()));
    outbox.send_counted(&Counted { id: recording.id, unrecorded: kinds.collect(), ..Counted::default() });
}

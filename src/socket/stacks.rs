//! Asks the ranks of a stalled run for their stacks.
//!
//! A rank offers two pipes. A byte in the first makes the kernel signal it, and Python's `faulthandler` then writes the
//! stack into the second. The pipes are the rank's, so they are used on a thread that nothing else waits for.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::thread::sleep;
use std::time::Duration;

use parking_lot::Mutex;

use crate::hub::{Hub, Observer};
use crate::ledger::{ConnectionId, Event, Frame, Input, Stack};
use crate::text::shortened;

/// A rank that has not answered by then is asked again, and counts as frozen only after three tries.
const ANSWER_WITHIN: Duration = Duration::from_millis(500);
/// Ranks are asked again after a quarter of the stall's length so far, within these seconds.
const REST_SECONDS: [f64; 2] = [1.0, 60.0];
/// What a pipe holds.
const ANSWER_BYTES: u64 = 64 << 10;
const FRAMES: usize = 64;
const NAME_BYTES: usize = 256;

/// The ranks that can be asked.
#[derive(Clone)]
pub struct Stacks {
    pipes: Arc<Mutex<HashMap<ConnectionId, Arc<Pipes>>>>,
    most: usize,
}

struct Pipes {
    questions: File,
    answers: File,
}

/// Wakes the thread when a rank stalls.
struct Alarm(mpsc::SyncSender<()>);

impl Observer for Alarm {
    fn event(&mut self, event: &Event) {
        if matches!(event, Event::Stalled { .. }) {
            _ = self.0.try_send(());
        }
    }
}

impl Stacks {
    /// Keeps the pipes of at `most` so many ranks.
    pub fn start(hub: &Hub, most: usize) -> Stacks {
        let stacks = Stacks { pipes: Arc::default(), most };
        let (alarm, alarms) = mpsc::sync_channel(1);
        hub.observe(Alarm(alarm));
        let (asker, hub) = (stacks.clone(), hub.clone());
        _ = std::thread::Builder::new().name("stacks".into()).spawn(move || {
            while alarms.recv().is_ok() {
                while let Some(rest) = asker.ask_stalled(&hub) {
                    _ = alarms.recv_timeout(rest);
                }
            }
        });
        stacks
    }

    /// Anything but two pipes is closed.
    pub fn offer(&self, connection: ConnectionId, descriptors: Vec<OwnedFd>) {
        // SAFETY: these commands take no pointers, and the descriptor is open.
        let is_pipe = |fd: &OwnedFd| unsafe {
            libc::fcntl(fd.as_raw_fd(), libc::F_GETPIPE_SZ) > 0
                && libc::fcntl(fd.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) == 0
        };
        let mut pipes = self.pipes.lock();
        if let Ok([questions, answers]) = <[OwnedFd; 2]>::try_from(descriptors)
            && pipes.len() < self.most
            && [&questions, &answers].into_iter().all(is_pipe)
        {
            pipes.insert(connection, Arc::new(Pipes { questions: questions.into(), answers: answers.into() }));
        }
    }

    pub fn forget(&self, connection: ConnectionId) {
        self.pipes.lock().remove(&connection);
    }

    /// Returns how long to rest, or `None` if nothing is stalled.
    fn ask_stalled(&self, hub: &Hub) -> Option<Duration> {
        let stalled = hub.with_ledger(|ledger, now| ledger.stalled_connections(now));
        let shortest = stalled.iter().map(|(_, seconds)| *seconds).reduce(f64::min)?;
        let pipes = |connection| Some((connection, self.pipes.lock().get(&connection)?.clone()));
        let mut awaited: Vec<_> = stalled.into_iter().filter_map(|(connection, _)| pipes(connection)).collect();
        let mut answers = Vec::new();
        for is_last_try in [false, false, true] {
            awaited.retain(|(_, pipes)| pipes.ask());
            sleep(if awaited.is_empty() { Duration::ZERO } else { ANSWER_WITHIN });
            awaited.retain(|(connection, pipes)| {
                let stack = parse(&pipes.read());
                let is_settled = is_last_try || !stack.0.is_empty();
                answers.extend(is_settled.then_some(Input::Stack { connection: *connection, stack }));
                !is_settled
            });
        }
        // Together, so that no rank is blamed for being the first to answer.
        hub.submit_all(&answers);
        Some(Duration::from_secs_f64((shortest / 4.0).clamp(REST_SECONDS[0], REST_SECONDS[1])))
    }
}

impl Pipes {
    /// False for a rank that has withdrawn its offer.
    fn ask(&self) -> bool {
        self.read();
        (&self.questions).write(b"?").is_ok()
    }

    fn read(&self) -> String {
        let mut bytes = Vec::new();
        // It ends with "would block", and keeps what it has read.
        _ = (&self.answers).take(ANSWER_BYTES).read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// The last dump in `text`, whose lines read `  File "train.py", line 41 in load`.
fn parse(text: &str) -> Stack {
    let frame = |line: &str| {
        let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
        let (number, function) = rest.split_once(" in ")?;
        // The end of a path tells the most.
        let file = file[file.ceil_char_boundary(file.len().saturating_sub(NAME_BYTES))..].to_owned();
        Some(Frame { file, line: number.parse().unwrap_or(0), function: shortened(function, NAME_BYTES) })
    };
    let last = text.rsplit("(most recent call first):").next().unwrap_or_default();
    Stack(last.lines().filter_map(frame).take(FRAMES).collect())
}

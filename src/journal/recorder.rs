//! Turns the ledger's input into lines, and queues them for the writer. Nothing here touches a file.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::configs::{self, Configs, Stored};
use super::memories::Memories;
use super::record::{ConnectedRank, Device, Record, Settings, State};
use crate::hub::Observer;
use crate::ledger::{self, ConnectionId, DeviceSample, Event, Input, Ledger};
use crate::protocol::{Hello, Message};

/// Beyond this much unwritten text, input is dropped until the writer has caught up.
const QUEUE_BYTES: usize = 16 << 20;
/// With this much waiting, the writer does not sleep out its period. More would take fresh pages for each batch.
const HURRY_BYTES: usize = 96 << 10;
const DEVICES_KEPT: usize = 1024;

pub enum Piece {
    /// A new segment begins. Its header is followed by `configs`, and then by the line of the `state`.
    Start {
        time: f64,
        gap: bool,
        configs: Vec<Arc<Stored>>,
        state: Vec<u8>,
    },
    Lines(Vec<u8>),
}

#[derive(Default)]
pub struct Batch {
    pub pieces: Vec<Piece>,
    /// Records that were never queued.
    pub dropped: u64,
    pub is_last: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Unstarted,
    Recording,
    /// The state is kept up, so that the next segment is right whatever is missing before it.
    Dropping,
}

#[derive(Default)]
pub struct Recorder {
    segment_bytes: usize,
    queue_bytes: usize,
    phase: Phase,
    batch: Batch,
    queued_bytes: usize,
    /// What the current segment may still take.
    room: usize,
    configs_in_segment: BTreeSet<u64>,

    now: f64,
    settings: Option<Settings>,
    devices: Vec<Device>,
    /// A device appeared while no rank was connected.
    devices_are_news: bool,
    ranks: BTreeMap<ConnectionId, (ConnectedRank, Option<Arc<Stored>>)>,
    configs: Configs,
    memories: Memories,
    /// The daemon closes the connections, so their end is no loss of a rank.
    is_hanging_up: bool,
}

impl Recorder {
    pub fn new(segment_bytes: usize, queue_bytes: usize) -> Recorder {
        Recorder { segment_bytes, queue_bytes, ..Recorder::default() }
    }

    pub fn record(&mut self, time: f64, input: &Input) {
        self.now = time;
        match self.phase {
            Phase::Recording if self.queued_bytes >= self.queue_bytes => self.phase = Phase::Dropping,
            Phase::Recording if self.room == 0 => self.begin_segment(),
            _ => {}
        }
        match *input {
            Input::Message { connection, message: Message::Step(ref report) } => {
                self.append(&Record::Step { time, connection, report: Box::new(report.clone()) });
                if let Some((rank, _)) = self.ranks.get_mut(&connection) {
                    rank.report.get_or_insert_default().advance_to(report);
                }
            }
            Input::Message { connection, message: Message::Hello(ref hello) } => self.hello(connection, hello),
            Input::Message { connection, message: Message::Bye } => {
                self.append(&Record::Bye { time, connection });
                self.ranks.remove(&connection);
            }
            Input::Disconnect { .. } if self.is_hanging_up => {}
            Input::Message { message: Message::Recording(_), .. } => {}
            Input::Disconnect { connection } => {
                self.append(&Record::Disconnect { time, connection });
                self.ranks.remove(&connection);
            }
            Input::Stack { connection, ref stack } => {
                self.append(&Record::Stack { time, connection, stack: stack.clone() })
            }
            Input::Accept { ref run } => self.append(&Record::Accept { time, run: run.to_string() }),
            Input::Tracing { ref run, ref news } => {
                self.append(&Record::Tracing { time, run: run.to_string(), news: news.clone() });
            }
            Input::Exit { code } => self.append(&Record::Exit { time, code }),
            Input::Memory(ref memory) => {
                self.append(&Record::Memory { time, memory: serde_json::to_value(memory).unwrap_or_default() });
            }
            Input::Devices(ref samples) => self.sample(samples),
            Input::Settings(ref settings) => {
                let settings = Settings::from(&**settings);
                self.settings = Some(settings.clone());
                self.append(&Record::Settings { time, settings });
            }
        }
        if self.phase == Phase::Unstarted {
            self.begin_segment();
        }
    }

    pub fn take(&mut self) -> Batch {
        self.queued_bytes = 0;
        let is_last = self.batch.is_last;
        mem::replace(&mut self.batch, Batch { is_last, ..Batch::default() })
    }

    /// The writer has lost its segment. Returns what was queued for it.
    pub fn suspend(&mut self) -> Vec<Piece> {
        (self.phase, self.queued_bytes) = (Phase::Dropping, 0);
        mem::take(&mut self.batch.pieces)
    }

    /// Ends a gap, if there is one, with a new segment.
    pub fn resume(&mut self) {
        if self.phase == Phase::Dropping {
            self.begin_segment();
        }
    }

    fn hello(&mut self, connection: ConnectionId, hello: &Hello) {
        if mem::take(&mut self.devices_are_news) {
            self.append(&Record::Devices { time: self.now, devices: self.devices.clone() });
        }
        let mut hello = hello.clone();
        let config = self.configs.take_from(&mut hello, configs::KEPT_BYTES);
        if let Some(config) = config.as_ref().filter(|_| self.phase == Phase::Recording)
            && self.configs_in_segment.insert(config.id)
        {
            self.write(|lines| lines.extend_from_slice(&config.line));
        }
        let rank = ConnectedRank { connection, config: config.as_ref().map(|config| config.id), hello, report: None };
        self.append(&Record::Hello { time: self.now, rank: Box::new(rank.clone()) });
        self.ranks.insert(connection, (rank, config));
    }

    /// Readings of an idle node enter no figure, and would push the runs out of the journal.
    fn sample(&mut self, samples: &[DeviceSample]) {
        let idle = self.ranks.is_empty();
        for device in samples.iter().map(Device::named_by) {
            match self.devices.iter().position(|known| known.is(&device)) {
                Some(at) if self.devices[at] != device => self.devices[at] = device,
                None if self.devices.len() < DEVICES_KEPT => self.devices.push(device),
                _ => continue,
            }
            self.devices_are_news |= idle;
        }
        if !idle {
            self.append(&Record::Devices { time: self.now, devices: samples.iter().map(Device::from).collect() });
        }
    }

    fn begin_segment(&mut self) {
        self.configs_in_segment.clear();
        let in_use = self.ranks.values().filter_map(|(_, config)| config.clone());
        let configs: Vec<_> = in_use.filter(|config| self.configs_in_segment.insert(config.id)).collect();
        let state = State {
            time: self.now,
            settings: self.settings.clone().unwrap_or_else(|| Settings::from(&ledger::Settings::default())),
            devices: self.devices.clone(),
            memories: self.memories.take(),
            ranks: self.ranks.values().map(|(rank, _)| rank.clone()).collect(),
        };
        let remembered: usize = state.memories.iter().map(|memory| memory.to_string().len()).sum();
        let mut line = Vec::new();
        Record::State(state).write_line(&mut line);
        let preamble = line.len() + configs.iter().map(|config| config.line.len()).sum::<usize>();
        // However large the preamble is, it never makes up more than half of what is written.
        // Memories that only some segments have do not count.
        let occasional = if self.memories.are_occasional() { remembered } else { 0 };
        self.room = self.segment_bytes.max(preamble - occasional);
        self.queued_bytes += preamble;
        let gap = self.phase == Phase::Dropping;
        self.batch.pieces.push(Piece::Start { time: self.now, gap, configs, state: line });
        (self.phase, self.devices_are_news) = (Phase::Recording, false);
    }

    fn append(&mut self, record: &Record) {
        match self.phase {
            Phase::Recording => self.write(|lines| record.write_line(lines)),
            Phase::Dropping => self.batch.dropped += 1,
            Phase::Unstarted => {}
        }
    }

    fn write(&mut self, add: impl FnOnce(&mut Vec<u8>)) {
        if !matches!(self.batch.pieces.last(), Some(Piece::Lines(_))) {
            self.batch.pieces.push(Piece::Lines(Vec::new()));
        }
        if let Some(Piece::Lines(lines)) = self.batch.pieces.last_mut() {
            let before = lines.len();
            add(lines);
            self.queued_bytes += lines.len() - before;
            self.room = self.room.saturating_sub(lines.len() - before);
        }
    }
}

/// The recorder, between the hub that feeds it and the writer that empties it.
#[derive(Clone)]
pub struct SharedRecorder(Arc<(Mutex<Recorder>, Condvar)>);

impl SharedRecorder {
    pub fn new(segment_bytes: usize) -> SharedRecorder {
        SharedRecorder(Arc::new((Mutex::new(Recorder::new(segment_bytes, QUEUE_BYTES)), Condvar::new())))
    }

    pub fn lock(&self) -> MutexGuard<'_, Recorder> {
        self.0.0.lock()
    }

    /// Locks the recorder after `period`, or sooner if it has much to write or was closed.
    pub fn wait(&self, period: Duration) -> MutexGuard<'_, Recorder> {
        let can_wait = |recorder: &mut Recorder| recorder.queued_bytes < HURRY_BYTES && !recorder.batch.is_last;
        let mut recorder = self.lock();
        self.0.1.wait_while_for(&mut recorder, can_wait, period);
        recorder
    }

    pub fn close(&self) {
        self.lock().batch.is_last = true;
        self.0.1.notify_one();
    }
}

impl Observer for SharedRecorder {
    fn input(&mut self, now: f64, input: &Input) {
        let mut recorder = self.lock();
        let before = recorder.queued_bytes;
        recorder.record(now, input);
        if before < HURRY_BYTES && recorder.queued_bytes >= HURRY_BYTES {
            self.0.1.notify_one();
        }
    }

    fn hanging_up(&mut self) {
        self.lock().is_hanging_up = true;
    }

    fn ledger(&mut self, ledger: &Ledger) {
        let recorder = &mut *self.lock();
        if recorder.room == 0 {
            recorder.memories.prepare(ledger, recorder.segment_bytes);
        }
    }

    fn event(&mut self, event: &Event) {
        if let Event::Dismissed { connection, .. } = event {
            self.lock().ranks.remove(connection);
        }
    }
}

//! The sampler threads: starting them, what they share, and ending them.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::board::Round;
use super::{Board, Options, Problem, Reading, Snapshot, Source, amdgpu, disk, neuron, nvml};
use crate::peak::PeakTable;

/// Receives each round's devices on the sampler's thread, and must not block.
type Listener = Arc<dyn Fn(&[Reading]) + Send + Sync>;

/// What a source's thread does until it is stopped.
type Work = Box<dyn FnOnce(&Sampler) -> Result<(), Stopped> + Send>;

/// Every source, with its period. A new one is a module, and a line here.
fn sources(options: &Options, monitor: &neuron::Child) -> Vec<(Source, Duration, Work)> {
    let Options { sample_every, sysfs, watch_disk, neuron_monitor, .. } = options.clone();
    let mut sources: Vec<(Source, Duration, Work)> = vec![
        (Source::Nvml, sample_every, Box::new(nvml::sample)),
        (Source::Amdgpu, sample_every, Box::new(move |sampler| amdgpu::sample(sampler, &sysfs))),
        (Source::Disk, sample_every, Box::new(move |sampler| disk::sample(sampler, &watch_disk))),
    ];
    if let Some(program) = neuron::program(neuron_monitor.as_deref()) {
        let child = monitor.clone();
        let work: Work = Box::new(move |sampler| neuron::supervise(sampler, &program, &child));
        sources.push((Source::Neuron, neuron::period(sample_every), work));
    }
    sources
}

/// What the thread of one source works with.
pub(super) struct Sampler {
    pub period: Duration,
    pub peaks: PeakTable,
    source: Source,
    board: Board,
    listener: Listener,
    /// Nothing is ever sent: the other end is dropped to stop the thread.
    running: mpsc::Receiver<()>,
}

impl Sampler {
    /// Five periods. The floor keeps a very short period from taking a busy machine for a hung driver.
    pub fn max_age(&self) -> Duration {
        (5 * self.period).max(Duration::from_secs(1))
    }

    /// Shows what a round that began at `began` has found.
    pub fn post(&self, round: Round, began: Instant) {
        if began.elapsed() <= self.max_age() && !round.devices.is_empty() {
            (self.listener)(&round.devices);
        }
        self.board.post(self.source, round, began, self.max_age());
    }

    pub fn mark_down(&self, problem: Problem) {
        self.board.mark_down(self.source, problem);
    }

    /// Takes the source off the board, because it has nothing to watch.
    pub fn withdraw(&self) {
        self.board.remove(self.source);
    }

    pub fn sleep_until(&self, time: Instant) -> Result<(), Stopped> {
        match self.running.recv_timeout(time.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Disconnected) => Err(Stopped),
            _ => Ok(()),
        }
    }
}

/// The thread is to end.
pub(super) struct Stopped;

/// The running samplers. Dropping this ends them without joining their threads, which may be stuck in a driver.
pub struct Samplers {
    running: Vec<mpsc::Sender<()>>,
    monitor: neuron::Child,
}

impl Samplers {
    pub fn start(
        options: &Options,
        peaks: &PeakTable,
        board: &Board,
        listener: impl Fn(&[Reading]) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let mut samplers = Self { running: Vec::new(), monitor: neuron::Child::default() };
        let listener: Listener = Arc::new(listener);
        for (source, period, work) in sources(options, &samplers.monitor) {
            let (sender, running) = mpsc::channel();
            samplers.running.push(sender);
            let (peaks, board, listener) = (peaks.clone(), board.clone(), listener.clone());
            spawn(Sampler { period, peaks, source, board, listener, running }, work)?;
        }
        Ok(samplers)
    }

    /// Samples until every source has told what it can, for a command that looks once.
    pub fn survey(options: &Options, peaks: &PeakTable) -> io::Result<Snapshot> {
        const LOOK_EVERY: Duration = Duration::from_millis(20);
        let options = Options { sample_every: options.sample_every.min(Duration::from_secs(1)), ..options.clone() };
        let board = Board::default();
        let _samplers = Self::start(&options, peaks, &board, |_| {})?;
        let deadline = Instant::now() + 5 * options.sample_every + neuron::START_ALLOWANCE;
        loop {
            std::thread::sleep(LOOK_EVERY);
            let snapshot = board.snapshot();
            let starting = |health: &super::Health| match health.problem {
                Some(Problem::Starting) => true,
                Some(Problem::Silent(_)) => health.source == Source::Neuron,
                _ => false,
            };
            // Rates need a second reading.
            let first_reading = |gpu: &Reading| gpu.up && gpu.driver.is_some() && gpu.means.seconds == 0.0;
            let unsettled = snapshot.sources.iter().any(starting) || snapshot.devices.iter().any(first_reading);
            if !unsettled || Instant::now() > deadline {
                return Ok(snapshot);
            }
        }
    }
}

impl Drop for Samplers {
    fn drop(&mut self) {
        self.running.clear();
        self.monitor.end_for_good();
    }
}

fn spawn(sampler: Sampler, work: Work) -> io::Result<()> {
    sampler.post(Round { problem: Some(Problem::Starting), ..Round::default() }, Instant::now());
    std::thread::Builder::new().name(sampler.source.to_string()).spawn(move || work(&sampler)).map(drop)
}

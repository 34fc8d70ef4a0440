//! AWS Trainium and Inferentia, through the reports of `neuron-monitor`.

mod chip;
mod cores;
mod monitor;
mod node;
mod report;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use monitor::{Child, START_ALLOWANCE};

use super::Problem;
use super::board::Round;
use super::reading::{NeuronNode, Reading};
use super::sampler::{Sampler, Stopped};
use crate::peak::PeakTable;
use monitor::Monitor;

const INSTALLED_MONITOR: &str = "/opt/aws/neuron/bin/neuron-monitor";
const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);

/// The program to run, if any. neuron-monitor asks EC2's metadata service about the instance, so it is never started
/// on a node that has no use for it.
pub fn program(chosen: Option<&Path>) -> Option<PathBuf> {
    if chosen.is_some() {
        return chosen.map(Path::to_owned);
    }
    let installed = if Path::new(INSTALLED_MONITOR).exists() { INSTALLED_MONITOR } else { "neuron-monitor" };
    has_device().then(|| installed.into())
}

/// A container is given only its own devices, so the first need not be `neuron0`.
fn has_device() -> bool {
    let is_device = |name: &str| name.strip_prefix("neuron").is_some_and(|index| index.parse::<u32>().is_ok());
    std::fs::read_dir("/dev").into_iter().flatten().flatten().any(|file| is_device(&file.file_name().to_string_lossy()))
}

/// Whole seconds: neuron-monitor takes any other period for 5 s, or prints nothing.
pub fn period(wanted: Duration) -> Duration {
    Duration::from_secs_f64(wanted.as_secs_f64().round().max(1.0))
}

/// Keeps the program running, with a longer wait after each life that was short.
pub fn supervise(sampler: &Sampler, program: &Path, child: &Child) -> Result<(), Stopped> {
    let mut node = NeuronNode::default();
    let mut back_off = FIRST_BACK_OFF;
    loop {
        let started = Instant::now();
        let problem = match Monitor::start(program, sampler.period, child) {
            Ok(monitor) => follow(monitor, sampler, &mut node),
            Err(problem) => problem,
        };
        sampler.mark_down(problem);
        if started.elapsed() > LONGEST_BACK_OFF {
            back_off = FIRST_BACK_OFF;
        }
        sampler.sleep_until(Instant::now() + back_off)?;
        back_off = (2 * back_off).min(LONGEST_BACK_OFF);
    }
}

/// Posts reports until the program ends or gives no more. A line that is no report does not count as a sign of life.
fn follow(mut monitor: Monitor, sampler: &Sampler, node: &mut NeuronNode) -> Problem {
    let mut deadline = Instant::now() + sampler.max_age() + START_ALLOWANCE;
    let mut previous: Option<Instant> = None;
    while let Some(line) = monitor.next_line(deadline) {
        let Some(mut devices) = node.take_line(&line, &sampler.peaks) else { continue };
        let now = Instant::now();
        for device in &mut devices {
            device.means.seconds = previous.map_or(0.0, |previous| (now - previous).as_secs_f64());
        }
        sampler.post(Round { devices, neuron: Some(node.clone()), ..Round::default() }, now);
        (previous, deadline) = (Some(now), now + sampler.max_age());
    }
    monitor.end()
}

impl NeuronNode {
    /// Adds a line of neuron-monitor's to the totals, and returns its readings. `None` if it is no report.
    pub fn take_line(&mut self, line: &[u8], peaks: &PeakTable) -> Option<Vec<Reading>> {
        let report = report::parse(line)?;
        node::add(self, &report);
        Some(cores::read(&report, peaks))
    }
}

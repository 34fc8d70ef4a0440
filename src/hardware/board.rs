//! The latest readings and the health of their sources.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use strum::{Display, IntoStaticStr};

use super::Problem;
use super::reading::{Disk, NeuronNode, Reading};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display, IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "lowercase")]
pub enum Source {
    Nvml,
    Amdgpu,
    Neuron,
    Disk,
    /// The GPUs of `mfud demo`.
    Simulated,
}

/// What one round of one source found.
#[derive(Clone, Debug, Default)]
pub struct Round {
    pub devices: Vec<Reading>,
    pub neuron: Option<NeuronNode>,
    pub disks: Vec<Disk>,
    /// Set where a part is missing, such as one GPU of eight.
    pub problem: Option<Problem>,
}

struct Entry {
    round: Round,
    /// When the round began, since a call in it may have hung for long.
    at: Instant,
    max_age: Duration,
    /// What has gone wrong since.
    failure: Option<Problem>,
}

impl Entry {
    fn is_fresh(&self) -> bool {
        self.at.elapsed() <= self.max_age
    }

    fn health(&self, source: Source) -> Health {
        let silence = (!self.is_fresh()).then_some(Problem::Silent(self.max_age));
        let problem = self.failure.clone().or(silence).or_else(|| self.round.problem.clone());
        Health { source, up: problem.is_none(), problem, age_seconds: self.at.elapsed().as_secs_f64() }
    }
}

#[derive(Default)]
struct Entries {
    latest: BTreeMap<Source, Entry>,
    logged: BTreeMap<Source, Option<Problem>>,
}

/// Shared with the sampler threads, none of which holds its lock during a call to a driver.
#[derive(Clone, Default)]
pub struct Board(Arc<Mutex<Entries>>);

impl Board {
    /// Everything that is fresh. Never waits for a driver.
    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot::default();
        for (&source, entry) in &self.0.lock().latest {
            if entry.is_fresh() {
                snapshot.devices.extend_from_slice(&entry.round.devices);
                snapshot.disks.extend_from_slice(&entry.round.disks);
                snapshot.neuron = snapshot.neuron.or_else(|| entry.round.neuron.clone());
            }
            snapshot.sources.push(entry.health(source));
        }
        snapshot
    }

    pub fn post_simulated(&self, devices: Vec<Reading>, max_age: Duration) {
        self.post(Source::Simulated, Round { devices, ..Round::default() }, Instant::now(), max_age);
    }

    pub(super) fn post(&self, source: Source, round: Round, at: Instant, max_age: Duration) {
        self.0.lock().latest.insert(source, Entry { round, at, max_age, failure: None });
        self.log_changes();
    }

    /// Marks a source as down. Its last readings stay until they are too old.
    pub(super) fn mark_down(&self, source: Source, problem: Problem) {
        self.0.lock().latest.entry(source).and_modify(|entry| entry.failure = Some(problem));
        self.log_changes();
    }

    pub(super) fn remove(&self, source: Source) {
        self.0.lock().latest.remove(&source);
        self.log_changes();
    }

    /// Looks at every source, not only the caller: one that hangs cannot say so itself.
    fn log_changes(&self) {
        let changes: Vec<_> = {
            let Entries { latest, logged } = &mut *self.0.lock();
            let all = latest.iter().map(|(&source, entry)| entry.health(source));
            all.filter(|now| logged.insert(now.source, now.problem.clone()).as_ref() != Some(&now.problem)).collect()
        };
        for Health { source, problem, .. } in changes {
            match problem {
                Some(Problem::Starting) => {}
                None => tracing::info!("{source}: sampling"),
                Some(problem @ Problem::NoDriver) => tracing::debug!("{source}: {problem}"),
                Some(problem) => tracing::warn!("{source}: {problem}; `mfud doctor` may know the fix"),
            }
        }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Snapshot {
    pub sources: Vec<Health>,
    pub devices: Vec<Reading>,
    pub neuron: Option<NeuronNode>,
    pub disks: Vec<Disk>,
}

impl Snapshot {
    /// Each source's name, and whether it is up.
    pub fn sources(&self) -> impl Iterator<Item = (&str, bool)> {
        self.sources.iter().map(|health| (health.source.into(), health.up))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Health {
    pub source: Source,
    pub up: bool,
    pub problem: Option<Problem>,
    /// Of its last round.
    pub age_seconds: f64,
}

impl Health {
    /// Whether the node has no such hardware, which is no fault.
    pub fn is_absent(&self) -> bool {
        self.problem == Some(Problem::NoDriver)
    }
}

//! The result, as `mfud profile --json` prints it. Times are seconds, and but for `traced` they are those of one step.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::peers::Peers;
use super::rank::Rank;
use super::{Class, MAX_DETAILED, Picture, findings};
use crate::finding::{Cause, Finding};
use crate::text;

const MAX_NOTES: usize = 12;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub ranks: Vec<RankProfile>,
    /// Largest first.
    pub findings: Vec<TraceFinding>,
    /// The rank that the others wait for, if that costs enough to be a finding.
    pub late_rank: Option<u32>,
    /// What a reader must know so as not to misread the figures.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RankProfile {
    pub rank: u32,
    pub file: String,
    pub device: Option<String>,
    /// If unknown, the whole trace stands for one step.
    pub steps: Option<u32>,
    /// Why nothing is known of the device.
    pub unknown: Option<String>,
    /// From the first device event to the last.
    pub traced: Option<Partition>,
    /// A step under the profiler, whose idle time is overstated.
    pub traced_step: Option<Partition>,
    /// A step without the profiler, if its time was given.
    pub step: Option<Partition>,
    /// The part of a traced step's exposed communication in which a peer had not yet come.
    pub waiting_for_peers: Option<f64>,
    /// Kernels, copies and fills.
    pub launches: Option<f64>,
    /// Kernels that run side by side each count in full.
    pub kernels: BTreeMap<Class, f64>,
    pub largest: Vec<Kernel>,
    /// By class and precision.
    pub rates: Vec<Rate>,
    /// The shapes that take longest.
    pub products: Vec<Rate>,
    /// `largest`, and many more.
    #[serde(skip)]
    pub compared: Vec<Kernel>,
    #[serde(skip)]
    pub picture: Option<Picture>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub compute: f64,
    pub exposed_communication: f64,
    pub exposed_copies: f64,
    pub idle: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kernel {
    pub name: String,
    pub class: Class,
    /// The one whose launches of it take longest.
    pub operator: Option<String>,
    pub calls: f64,
    pub seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    pub class: Class,
    pub precision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<String>,
    pub calls: f64,
    pub seconds: f64,
    pub flops_per_second: f64,
    pub peak_flops_per_second: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TraceFinding {
    /// Its share is of the untraced step, or else of the traced one.
    #[serde(flatten)]
    pub finding: Finding,
    /// The rank on which it is largest, and of which the figures are.
    pub rank: u32,
    pub seconds: f64,
    pub evidence: Vec<String>,
}

impl Partition {
    /// With their titles.
    pub fn parts(&self) -> [(&'static str, f64); 4] {
        [
            ("compute", self.compute),
            ("exposed communication", self.exposed_communication),
            ("exposed copies", self.exposed_copies),
            ("idle", self.idle),
        ]
    }

    pub fn busy(&self) -> f64 {
        self.compute + self.exposed_communication + self.exposed_copies
    }

    pub fn seconds(&self) -> f64 {
        self.busy() + self.idle
    }

    pub(super) fn filled_to(self, seconds: f64) -> Partition {
        Partition { idle: (seconds - self.busy()).max(0.0), ..self }
    }

    pub(super) fn divided(self, steps: f64) -> Partition {
        let [compute, exposed_communication, exposed_copies, idle] = self.parts().map(|(_, seconds)| seconds / steps);
        Partition { compute, exposed_communication, exposed_copies, idle }
    }
}

impl RankProfile {
    /// The step that shares are of: the untraced one if it is known.
    pub fn best_step(&self) -> Option<Partition> {
        self.step.or(self.traced_step)
    }
}

impl Profile {
    pub(super) fn new(ranks: Vec<Rank>, peers: Peers) -> Profile {
        let findings = findings::judge(&ranks, peers.late);
        let late = peers.late.filter(|_| findings.iter().any(|it| it.finding.kind == Cause::Straggler));
        let late_rank = late.map(|(place, _)| ranks[place].profile.rank);
        let mut notes = notes(&ranks);
        notes.extend(peers.notes);
        let mut ranks: Vec<_> = ranks.into_iter().map(|rank| rank.profile).collect();
        for rank in ranks.iter_mut().skip(MAX_DETAILED).filter(|rank| Some(rank.rank) != late_rank) {
            (rank.largest, rank.rates, rank.products, rank.picture) = Default::default();
        }
        Profile { ranks, findings, late_rank, notes }
    }
}

/// Each note once, with its ranks unless it holds for all.
fn notes(ranks: &[Rank]) -> Vec<String> {
    let mut notes = Vec::<(String, Vec<u32>)>::new();
    for Rank { profile, notes: own, .. } in ranks.iter().filter(|rank| rank.profile.traced.is_some()) {
        let multiplies = profile.kernels.keys().any(|class| class.multiplies());
        let general = [
            (
                profile.steps.is_none(),
                "No steps are marked, so the whole trace stands for one. --steps gives their number.",
            ),
            (
                profile.step.is_none(),
                "Tracing slows the host, so idle time is overstated, and shares are of the traced step. \
                 --step-seconds gives the untraced one.",
            ),
            (
                multiplies && profile.rates.is_empty(),
                "The products' rates are unknown. They need record_shapes=True, and operators outside CUDA graphs.",
            ),
            (
                !profile.rates.is_empty() && profile.rates.iter().all(|rate| rate.peak_flops_per_second.is_none()),
                "No peak is known for these products. --device names one of `mfud devices`.",
            ),
        ];
        let general = general.into_iter().filter_map(|(holds, note)| holds.then_some(note));
        for note in own.iter().map(String::as_str).chain(general) {
            match notes.iter_mut().find(|(known, _)| known == note) {
                Some((_, ranks)) => ranks.push(profile.rank),
                None => notes.push((note.into(), vec![profile.rank])),
            }
        }
    }
    notes.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
    let worded = |(note, own): (String, Vec<u32>)| {
        if own.len() == ranks.len() { note } else { format!("For {}: {note}", text::ranks_named(&own)) }
    };
    notes.into_iter().take(MAX_NOTES).map(worded).collect()
}

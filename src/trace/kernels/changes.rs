//! What changed from a baseline's step to this one. Each figure is the mean over the ranks that have kernels.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Partition, Profile, RankProfile};
use crate::finding::Cause;

const MAX_KERNELS: usize = 8;
/// A smaller share of the longer step is noise.
const MIN_SHARE: f64 = 0.005;

#[derive(Debug, Serialize)]
pub struct Changes {
    /// Whether both steps are untraced. If not, both are traced.
    pub untraced: bool,
    pub step: Change,
    /// These lists have the largest change first.
    pub parts: Vec<Change>,
    pub classes: Vec<Change>,
    pub kernels: Vec<Change>,
    pub new_findings: Vec<Cause>,
    pub gone_findings: Vec<Cause>,
}

/// Seconds of a step.
#[derive(Debug, Serialize)]
pub struct Change {
    pub name: String,
    pub before: f64,
    pub after: f64,
}

impl Change {
    pub fn seconds(&self) -> f64 {
        self.after - self.before
    }
}

impl Changes {
    /// Fails with the reason if the two have no steps to compare.
    pub fn between(baseline: &Profile, profile: &Profile) -> Result<Changes, &'static str> {
        let sides = [baseline, profile].map(|side| Vec::from_iter(side.ranks.iter().filter(|it| it.traced.is_some())));
        let ranks = || sides.iter().flatten();
        if sides.iter().any(Vec::is_empty) {
            return Err("one side has no kernels");
        }
        if ranks().any(|rank| rank.steps.is_none()) && ranks().any(|rank| rank.steps.is_some()) {
            return Err("only one side marks its steps; --steps gives their number for both");
        }
        let untraced = ranks().all(|rank| rank.step.is_some());
        let step_of = |rank: &RankProfile| if untraced { rank.step } else { rank.traced_step }.unwrap_or_default();
        let named = |parts: Partition| parts.parts().map(|(name, seconds)| (name.replace(' ', "_"), seconds)).into();
        let step = means(&sides, |rank| vec![("step".into(), step_of(rank).seconds())]).swap_remove(0);
        let least = step.before.max(step.after) * MIN_SHARE;
        let notable = |changes: Vec<Change>| changes.into_iter().filter(|change| change.seconds().abs() >= least);
        let classes =
            |rank: &RankProfile| rank.kernels.iter().map(|(it, time)| (<&str>::from(it).into(), *time)).collect();
        let kernels = |rank: &RankProfile| rank.compared.iter().map(|it| (it.name.clone(), it.seconds)).collect();
        Ok(Changes {
            untraced,
            parts: notable(means(&sides, |rank| named(step_of(rank)))).collect(),
            classes: notable(means(&sides, classes)).collect(),
            kernels: notable(means(&sides, kernels)).take(MAX_KERNELS).collect(),
            new_findings: only_in(profile, baseline),
            gone_findings: only_in(baseline, profile),
            step,
        })
    }
}

fn means(sides: &[Vec<&RankProfile>; 2], figures: impl Fn(&RankProfile) -> Vec<(String, f64)>) -> Vec<Change> {
    let mut sums = BTreeMap::<String, [f64; 2]>::new();
    for (side, ranks) in sides.iter().enumerate() {
        for (name, seconds) in ranks.iter().flat_map(|rank| figures(rank)) {
            sums.entry(name).or_default()[side] += seconds / ranks.len() as f64;
        }
    }
    let mut changes: Vec<_> = sums.into_iter().map(|(name, [before, after])| Change { name, before, after }).collect();
    changes.sort_by(|a, b| b.seconds().abs().total_cmp(&a.seconds().abs()));
    changes
}

fn only_in(one: &Profile, other: &Profile) -> Vec<Cause> {
    let kinds = |profile: &Profile| Vec::from_iter(profile.findings.iter().map(|it| it.finding.kind));
    kinds(one).into_iter().filter(|kind| !kinds(other).contains(kind)).collect()
}

//! A job's regressions. Synchronous nodes all see the same drop, but only one of them may know why.

use crate::finding::Cause;
use crate::ledger::Regression;

/// One drop, as each node saw it.
struct Sightings(Vec<(usize, Regression)>);

/// Takes each node's events in their order: a regression when it began, and again when it ended.
pub fn merge(nodes: Vec<Vec<Regression>>) -> Vec<Regression> {
    let mut drops: Vec<Sightings> = Vec::new();
    for (node, mut regressions) in nodes.into_iter().enumerate() {
        regressions.dedup_by(|later, earlier| {
            let same = (later.step, later.time) == (earlier.step, earlier.time);
            if same {
                std::mem::swap(later, earlier);
            }
            same
        });
        // One that was open when its daemon ended may have no event for its end.
        for later in 1..regressions.len() {
            let step = regressions[later].step;
            regressions[later - 1].ended_step.get_or_insert(step);
        }
        let of_other_nodes = drops.len();
        for regression in regressions {
            match drops[..of_other_nodes].iter_mut().find(|drop| drop.is_seen_in(node, &regression)) {
                Some(drop) => drop.0.push((node, regression)),
                None => drops.push(Sightings(vec![(node, regression)])),
            }
        }
    }
    let mut merged: Vec<_> = drops.into_iter().filter_map(Sightings::best_explained).collect();
    merged.sort_by(|a, b| a.time.total_cmp(&b.time));
    merged
}

impl Sightings {
    fn is_seen_in(&self, node: usize, regression: &Regression) -> bool {
        let began_before_end = |a: &Regression, b: &Regression| b.ended_step.is_none_or(|end| a.step < end);
        self.0.iter().all(|(seen_by, _)| *seen_by != node)
            && self.0.iter().any(|(_, seen)| began_before_end(seen, regression) && began_before_end(regression, seen))
    }

    fn best_explained(self) -> Option<Regression> {
        let seen = || self.0.iter().map(|(_, regression)| regression);
        // The nodes that only wait for the slow one see their backward passes grow, or else their forward passes.
        let vagueness = |cause: Cause| {
            (cause == Cause::Unknown, cause.is_only_a_part(), cause == Cause::Backward, cause == Cause::Forward)
        };
        let mut best = seen().min_by_key(|seen| (vagueness(seen.cause), seen.rank.is_none(), seen.step))?.clone();
        let agreeing = seen().filter(|seen| seen.cause == best.cause).count();
        // A node with a single rank always blames it. Where most nodes find the same, no one rank is to blame.
        if best.rank.is_some() && agreeing > 1 {
            best.summary += &format!("; {agreeing} nodes found this cause");
            if 2 * agreeing > self.0.len() {
                best.rank = None;
            }
        }
        Some(best)
    }
}

//! A job's stalls and its failure, from what each node saw of them, and the work that its restarts undid.

use super::job::Job;
use crate::ledger::{FirstFailure, RankView, Stall};

/// What ended the job's last start.
pub fn failure(job: &Job) -> Option<FirstFailure> {
    let last_parts = job.nodes.iter().filter_map(|node| node.last());
    last_parts.filter_map(|part| part.view.failure.clone()).reduce(FirstFailure::more_telling)
}

/// A stall that several nodes saw is listed once, as the node with the strongest evidence saw it.
pub fn stalls(job: &Job) -> Vec<Stall> {
    let mut merged: Vec<(Vec<usize>, Stall)> = Vec::new();
    for (node, parts) in job.nodes.iter().enumerate() {
        for view in parts.iter().map(|part| &part.view) {
            for stall in view.past_stalls.iter().chain(&view.stall) {
                let is_same = |other: &Stall| {
                    other.step.zip(stall.step).is_some_and(|(a, b)| a.abs_diff(b) <= view.info.log_every)
                };
                match merged.iter_mut().find(|(nodes, other)| !nodes.contains(&node) && is_same(other)) {
                    Some((nodes, other)) => {
                        nodes.push(node);
                        if stall.evidence > other.evidence {
                            *other = stall.clone();
                        }
                    }
                    None => merged.push((vec![node], stall.clone())),
                }
            }
        }
    }
    merged.sort_by(|a, b| a.1.time.total_cmp(&b.1.time));
    merged.into_iter().map(|(_, stall)| stall).collect()
}

/// The training seconds that a rank lost to rewinds, under each of its daemons and between them. The earliest comes first.
pub fn discarded_seconds<'a>(views: impl DoubleEndedIterator<Item = &'a RankView>) -> f64 {
    let (mut seconds, mut resumed_at) = (0.0, u64::MAX);
    for view in views.rev() {
        seconds += view.discarded_seconds + view.progress.seconds_after(resumed_at);
        resumed_at = resumed_at.min(view.progress.first_step().unwrap_or(u64::MAX));
    }
    seconds
}

/// The same in steps.
pub fn redone_steps(views: &[&RankView]) -> u64 {
    let (mut redone, mut highest) = (0_u64, 0);
    for view in views {
        let (first, last) = (view.progress.first_step().unwrap_or(0), view.step.unwrap_or(0));
        redone = redone.saturating_add(view.redone_steps).saturating_add(last.min(highest).saturating_sub(first));
        highest = highest.max(last);
    }
    redone
}

//! Which parts make up one job. A name alone does not tell: a script that is started twice has the same name twice.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::part::Part;
use crate::ledger::RankState;

/// Nodes of one launch train at the same time, by clocks that may be this far apart.
const CLOCK_SKEW_SECONDS: f64 = 600.0;

pub struct Job {
    /// For each node, or each place in the job that nodes took in turn, its parts in the order of time.
    pub nodes: Vec<Vec<Part>>,
}

impl Job {
    /// The jobs in the order in which they began.
    pub fn group(mut parts: Vec<Part>) -> Vec<Job> {
        parts.sort_by(|a, b| a.history.since.total_cmp(&b.history.since));
        let mut jobs: Vec<Job> = Vec::new();
        let mut by_name: BTreeMap<Arc<str>, Vec<usize>> = BTreeMap::new();
        for part in parts {
            let namesakes = by_name.entry(part.view.run.clone()).or_default();
            let latest = |fits: fn(&Job, &Part) -> bool| namesakes.iter().copied().rfind(|&at| fits(&jobs[at], &part));
            let beside = namesakes.iter().filter_map(|&at| Some((at, jobs[at].distance_to(&part)?)));
            let nearest = beside.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(at, _)| at);
            let home = latest(Job::was_begun_by).or(nearest).or_else(|| latest(Job::is_resumed_by));
            match home {
                Some(at) if part.origin.is_some() => jobs[at].add(part),
                _ => {
                    namesakes.extend(part.origin.is_some().then_some(jobs.len()));
                    jobs.push(Job { nodes: vec![vec![part]] });
                }
            }
        }
        jobs
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.nodes.iter().flatten()
    }

    /// The same processes go on under another daemon, or the daemon took over this run, which had not finished.
    fn was_begun_by(&self, part: &Part) -> bool {
        let lineage = |part: &'_ Part| part.origin.as_ref().map(|origin| origin.lineage.clone());
        self.nodes.iter().filter(|node| node.iter().any(|own| own.shares_a_rank_with(part))).any(|node| {
            let finished =
                node.last().is_some_and(|last| last.view.ranks.iter().all(|it| it.state == RankState::Finished));
            let anew = part.history.is_new || finished && part.history.first_step == 0;
            !anew
                && node.iter().any(|own| {
                    lineage(own) == lineage(part) || !own.history.attempts.is_disjoint(&part.history.attempts)
                })
        })
    }

    /// If the part can be another node of this job: how far apart they began.
    fn distance_to(&self, part: &Part) -> Option<f64> {
        let beside =
            |own: &Part| own.view.info.world_size == part.view.info.world_size && !own.shares_a_rank_with(part);
        let at_once = self.parts().filter(|own| part.history.since <= own.until + CLOCK_SKEW_SECONDS);
        let distance = at_once.map(|own| part.history.since - own.history.since).reduce(f64::min);
        distance.filter(|_| self.parts().all(beside))
    }

    fn is_resumed_by(&self, part: &Part) -> bool {
        self.parts().any(|own| own.history.first_step < part.history.first_step)
    }

    fn add(&mut self, part: Part) {
        match self.nodes.iter_mut().find(|node| node.last().is_some_and(|last| last.shares_a_rank_with(&part))) {
            Some(node) => node.push(part),
            None => self.nodes.push(vec![part]),
        }
    }
}

//! Where runs begin and end: a name that is used again, a command's exit, and what one daemon hands to the next.

use std::sync::Arc;

use super::failure::FirstFailure;
use super::memory::{Identity, Memory};
use super::rank::{Link, RankState};
use super::run::Run;
use super::{Event, Ledger};
use crate::protocol::{Failure, Fault, Rejection};

impl Ledger {
    /// What a later daemon needs of each run, the live ones and the latest first.
    pub fn memories(&self) -> impl Iterator<Item = Memory> {
        let mut runs: Vec<_> = self.runs.values().collect();
        runs.sort_by(|a, b| b.ended.unwrap_or(f64::INFINITY).total_cmp(&a.ended.unwrap_or(f64::INFINITY)));
        runs.into_iter().map(|run| Memory {
            run: run.name.clone(),
            detector: run.detector.clone(),
            ranks: run.identities().cloned().collect(),
        })
    }

    /// Takes over a run from an earlier daemon, unless this one has learnt something of its own or has another run.
    pub fn restore(&mut self, memory: Memory) {
        let has_learnt =
            |run: &Run| run.detector.baseline(None).is_some() || run.detector.regressions().next().is_some();
        if !self.runs.get(&memory.run).is_some_and(has_learnt) {
            self.recall(memory);
        }
    }

    /// The same, whatever was learnt: for a replay that began later than the daemon that wrote the memory.
    pub fn recall(&mut self, Memory { run: name, detector, mut ranks }: Memory) {
        let run = self.runs.entry(name).or_insert_with_key(|name| {
            let mut run = Run::new(name.clone());
            run.ended = Some(f64::NEG_INFINITY);
            run
        });
        ranks.iter_mut().for_each(|rank| _ = rank.finished.get_or_insert(false));
        if !run.ranks.values().any(|rank| rank.identity.begins_anew_after(ranks.iter())) {
            (run.detector, run.remembered) = (detector, ranks);
            run.detector.restart();
        }
        self.forget_oldest();
    }

    /// The connections of a run's ranks.
    pub fn connections_of(&self, run: &str) -> impl Iterator<Item = super::ConnectionId> {
        self.runs.get(run).into_iter().flat_map(|run| run.ranks.values().filter_map(|rank| rank.connection()))
    }

    /// Ends and forgets the run of this name, if `newcomer` begins another.
    pub(super) fn make_way(&mut self, now: f64, name: &str, newcomer: &Identity) {
        if !self.runs.get(name).is_some_and(|run| newcomer.begins_anew_after(run.identities())) {
            return;
        }
        let has_finished =
            self.runs[name].identities().any(|own| own.rank == newcomer.rank && own.finished == Some(true));
        for connection in self.connections_of(name).collect::<Vec<_>>() {
            if has_finished {
                self.leave(now, connection, RankState::Finished);
                self.superseded.insert(connection);
            } else {
                self.leave(now, connection, RankState::Lost);
                let notice = Fault::TakenOver.because(format!("a job with another model took over run `{name}`"));
                self.events.push_back(Event::Dismissed { connection, notice });
            }
        }
        let view = self.run(now, name).map(Box::new);
        self.runs.remove(name);
        self.events.push_back(Event::Superseded { run: name.into(), view });
    }

    /// The command that the runs belong to has failed. Unless a rank has said why, its last run did not finish after all.
    pub(super) fn fail_last_run(&mut self, now: f64, exit_code: i32) {
        let seen = self.runs.values_mut().filter(|run| !run.ranks.is_empty());
        let Some(run) = seen.max_by(|a, b| a.ended.unwrap_or(now).total_cmp(&b.ended.unwrap_or(now))) else { return };
        let known = run.failure.as_ref();
        if known.is_some_and(|failure| failure.has_a_cause() || run.world_size > 1) {
            return;
        }
        let said = Failure { exit_code: Some(exit_code), ..Failure::default() };
        let step = run.current_ranks().filter_map(|rank| rank.step()).max();
        run.failure = Some(FirstFailure::new((run.world_size == 1).then_some(0), step, now, said));
        for rank in run.ranks.values_mut().filter(|rank| rank.link == Link::Gone(RankState::Finished)) {
            (rank.link, rank.identity.finished) = (Link::Gone(RankState::Lost), Some(false));
        }
    }

    pub(super) fn accept(&mut self, name: &Arc<str>) -> Result<(), Rejection> {
        let run = self
            .runs
            .get_mut(name)
            .ok_or_else(|| Fault::OutOfRange.because(format!("the daemon has no run `{name}`")))?;
        let none =
            || Fault::OutOfOrder.because(format!("run `{name}` is in no regression, so there is nothing to accept"));
        let regression = run.detector.accept().ok_or_else(none)?;
        self.events.push_back(Event::Regression { run: name.clone(), regression });
        Ok(())
    }
}

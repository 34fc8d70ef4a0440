//! A stall, and the rank that causes it. Synchronous ranks all fall silent together, so silence alone names nobody.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::rank::{Link, Rank, RankState};
use super::run::Run;
use super::stack::Stack;
use crate::text::{grouped, ranks_named};

/// Distinct stacks that a stall keeps, the culprit's first.
const STACKS_KEPT: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Stall {
    /// The lowest of `ranks`.
    pub rank: Option<u32>,
    /// The culprits. There are none where this node cannot tell.
    pub ranks: Vec<u32>,
    pub evidence: Option<Evidence>,
    /// The part of the step that the culprit is in, or its pause. Without a culprit, what all ranks have in common.
    pub part: Option<String>,
    pub stack: Option<Vec<String>>,
    /// The highest step reported, when the silence began, and how long it has lasted.
    pub step: Option<u64>,
    pub time: f64,
    pub seconds: f64,
    /// All of it in a clause.
    pub summary: String,
    pub stacks: Vec<SharedStack>,
    #[serde(skip)]
    silent_ranks: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SharedStack {
    pub ranks: Vec<u32>,
    /// `None` for ranks that gave no answer.
    pub stack: Option<Vec<String>>,
}

/// Why a rank is blamed, the weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case")]
pub enum Evidence {
    OtherCollective = 1,
    Behind,
    NotWaiting,
    NoAnswer,
    LoadingData,
    OnlyRank,
    Lost,
}

impl Stall {
    /// `None` unless a rank is stalled.
    pub(super) fn of(run: &Run, now: f64, stall_after: f64) -> Option<Stall> {
        let stalled = || run.current_ranks().filter(|rank| rank.state(now, stall_after) == RankState::Stalled);
        let time = stalled().map(|rank| rank.attempt.stall_timer.heard).reduce(f64::min)?;
        let silent: Vec<_> = run.current_ranks().filter(|rank| rank.is_silent(now, stall_after)).collect();
        let (evidence, culprits) = blame(run, &silent).unzip();
        let culprits = culprits.unwrap_or_default();
        let ranks: Vec<_> = culprits.iter().map(|rank| rank.hello.rank).collect();

        let alike = |ranks: &&Vec<&Rank>| ranks.iter().all(|rank| answer(rank) == answer(ranks[0]));
        let shown = culprits.first().or(Some(&silent).filter(alike).and_then(|ranks| ranks.first()));
        let stack = shown.and_then(|rank| answer(rank));
        let pause = shown.and_then(|rank| rank.attempt.pause.clone());
        let part = pause.or(stack.and_then(Stack::part).map(String::from));
        let mut summary = match evidence {
            Some(evidence) => format!("{} {}", ranks_named(&ranks), charge(evidence, &culprits)),
            None => no_culprit(run, &silent),
        };
        summary.extend(part.as_ref().map(|part| format!(", in {part}")));
        summary.extend(stack.and_then(Stack::location).map(|location| format!(", at {location}")));
        Some(Stall {
            rank: ranks.first().copied(),
            evidence,
            part,
            stack: stack.map(Stack::lines),
            step: run.current_ranks().filter_map(Rank::step).max(),
            time,
            seconds: now - time,
            summary,
            stacks: merged_stacks(&silent, &ranks),
            ranks,
            silent_ranks: silent.len(),
        })
    }

    /// Takes a later look at the same stall. Once ranks begin to go on or to die, those left say nothing of its cause.
    pub(super) fn update(&mut self, later: Stall, now: f64) {
        if later.silent_ranks >= self.silent_ranks {
            *self = Stall { time: self.time, ..later };
        }
        self.seconds = now - self.time;
    }
}

fn answer(rank: &Rank) -> Option<&Stack> {
    rank.attempt.stack.as_ref().filter(|stack| !stack.0.is_empty())
}

fn waits_in(rank: &Rank) -> Option<&str> {
    answer(rank)?.waits_in()
}

/// The strongest evidence that sets some ranks apart from the others.
fn blame<'a>(run: &'a Run, silent: &[&'a Rank]) -> Option<(Evidence, Vec<&'a Rank>)> {
    let those = |test: &dyn Fn(&Rank) -> bool| silent.iter().copied().filter(|rank| test(rank)).collect::<Vec<_>>();
    let failed = run.failure.as_ref().and_then(|failure| run.ranks.get(&failure.rank?)).map(Box::as_ref);
    let waiting = those(&|rank| waits_in(rank).is_some()).len();
    let busy = those(&|rank| answer(rank).is_some() && waits_in(rank).is_none());
    let latest = run.current_ranks().filter_map(Rank::step).max();
    let suspects = [
        (Evidence::Lost, Vec::from_iter(failed.filter(|rank| rank.link == Link::Gone(RankState::Lost)))),
        (Evidence::OnlyRank, those(&|_| run.world_size == 1)),
        (
            Evidence::LoadingData,
            those(&|rank| waits_in(rank).is_none() && answer(rank).and_then(Stack::part) == Some("data")),
        ),
        (Evidence::NoAnswer, those(&|rank| rank.attempt.stack.is_some() && answer(rank).is_none())),
        // On a GPU a rank may wait for its peers in any line that reads a result, so many in such a line are no culprits.
        (Evidence::NotWaiting, if busy.len() <= waiting { busy } else { Vec::new() }),
        (Evidence::Behind, those(&|rank| latest.is_some_and(|latest| rank.is_behind(latest)))),
    ];
    let sets_apart = |ranks: &[&Rank]| !ranks.is_empty() && ranks.len() < run.world_size.max(2) as usize;
    suspects.into_iter().find(|(_, ranks)| sets_apart(ranks)).or_else(|| strays(silent))
}

/// The ranks that are in another line than most. Between equally many, a call that every step makes is the right one.
fn strays<'a>(silent: &[&'a Rank]) -> Option<(Evidence, Vec<&'a Rank>)> {
    let mut places = BTreeMap::<_, Vec<&Rank>>::new();
    // The stages of a pipeline run different code.
    for &rank in silent.iter().filter(|rank| rank.hello.parallel.pp == 1) {
        if let Some(stack) = answer(rank) {
            places.entry((stack.location(), stack.waits_in())).or_default().push(rank);
        }
    }
    let weight = |ranks: &Vec<&Rank>| {
        let routine = match waits_in(ranks[0]) {
            Some("backward") => 2,
            Some(call) if call.contains("reduce") => 1,
            _ => 0,
        };
        (ranks.len(), routine)
    };
    let mut places: Vec<_> = places.into_values().collect();
    places.sort_by_key(|ranks| Reverse(weight(ranks)));
    let [usual, next, ..] = &places[..] else { return None };
    let mut strays = places[1..].concat();
    strays.sort_by_key(|rank| rank.hello.rank);
    let evidence = if waits_in(strays[0]).is_some() { Evidence::OtherCollective } else { Evidence::NotWaiting };
    (weight(usual) > weight(next) && strays.len() <= usual.len()).then_some((evidence, strays))
}

fn charge(evidence: Evidence, culprits: &[&Rank]) -> String {
    let [is, has] = if culprits.len() == 1 { ["is", "has"] } else { ["are", "have"] };
    match evidence {
        Evidence::Lost => format!("{has} failed, and the others wait"),
        Evidence::OnlyRank => format!("{has} stopped reporting"),
        Evidence::NoAnswer => format!("{is} stopped or frozen: asked for a stack, nothing came"),
        Evidence::LoadingData | Evidence::NotWaiting => format!("{is} holding up the others"),
        Evidence::Behind => format!("{is} behind the others, at step {}", grouped(culprits[0].step().unwrap_or(0))),
        Evidence::OtherCollective => {
            format!("{is} in another collective than the others ({})", waits_in(culprits[0]).unwrap_or_default())
        }
    }
}

fn no_culprit(run: &Run, silent: &[&Rank]) -> String {
    let (here, all) = (run.current_ranks().count(), run.world_size as usize);
    if silent.len() < run.current_ranks().filter(|rank| rank.connection().is_some()).count() {
        let numbers: Vec<_> = silent.iter().map(|rank| rank.hello.rank).collect();
        format!("{} stopped reporting", ranks_named(&numbers))
    } else if here >= all {
        "all ranks have stopped reporting".into()
    } else if silent.iter().all(|rank| waits_in(rank).is_some()) {
        "all ranks of this node wait for their peers, so look at the other nodes".into()
    } else {
        "all ranks of this node have stopped reporting".into()
    }
}

fn merged_stacks(silent: &[&Rank], culprits: &[u32]) -> Vec<SharedStack> {
    let mut sharers = BTreeMap::<_, Vec<u32>>::new();
    for rank in silent.iter().filter(|rank| rank.attempt.stack.is_some()) {
        sharers.entry(answer(rank).map(|stack| &stack.0)).or_default().push(rank.hello.rank);
    }
    let mut sharers: Vec<_> = sharers.into_iter().collect();
    sharers.sort_by_key(|(_, ranks)| (!culprits.contains(&ranks[0]), Reverse(ranks.len()), ranks[0]));
    let kept = sharers.into_iter().take(STACKS_KEPT);
    kept.map(|(frames, ranks)| SharedStack { ranks, stack: frames.map(|it| Stack(it.clone()).lines()) }).collect()
}

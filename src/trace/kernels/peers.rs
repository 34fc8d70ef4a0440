//! Tells waiting for a peer from moving data, by comparing each collective across ranks.
//!
//! A collective ends on all ranks at about the same time. So it is shortest on the rank that came last, and what it
//! takes longer elsewhere is waiting. Only lengths are compared, so the nodes' clocks need not agree.

use std::collections::{BTreeMap, BTreeSet};

use super::Class;
use super::event::{PAIRWISE, hash};
use super::host::Host;
use super::rank::Rank;
use super::spans::{Span, Spans, total};
use super::work::Run;

/// Of one trace. Later ones are not compared.
const MAX_COLLECTIVES: usize = 20_000;
/// Traces that lie further apart, by their hosts' clocks, are not of the same steps.
const CLOCK_TOLERANCE_SECONDS: f64 = 2.0;
/// A rank is the late one if it causes this share of all waiting.
const LATE_SHARE: f64 = 0.6;

/// The number of the trace's first step, the process group, and the kernel's name.
type Series = (Option<u32>, Option<u32>, u32);

#[derive(Default)]
pub struct Collectives {
    series: BTreeMap<Series, Vec<Span>>,
    /// When nothing but communication ran.
    exposed: Spans,
    /// In seconds since 1970.
    traced: Span,
}

impl Collectives {
    pub fn of(host: &Host, runs: &[&Run], exposed: Spans, first_step: Option<u32>, window: Span) -> Collectives {
        let mut series = BTreeMap::<Series, Vec<Span>>::new();
        let mut last = f64::MIN;
        for run in runs.iter().filter(|run| run.class == Class::Communication).take(MAX_COLLECTIVES) {
            let group = run.activity.group.or(run.context.collective.and_then(|place| host.operator(place).detail));
            series.entry((first_step, group, hash(&run.name.shown))).or_default().push(run.span());
            last = last.max(run.span().end);
        }
        let epoch = host.trace.epoch();
        let exposed = exposed.within(Span { start: f64::MIN, end: last }).collect();
        Collectives { series, exposed, traced: Span { start: epoch + window.start, end: epoch + window.end } }
    }
}

#[derive(Default)]
pub struct Peers {
    /// Its place among the traces, and the share of all waiting that it causes.
    pub late: Option<(usize, f64)>,
    pub notes: Vec<String>,
}

/// Sets each rank's `waiting_for_peers`.
pub fn compare(ranks: &mut [Rank]) -> Peers {
    let mut members = BTreeMap::<Series, Vec<(usize, &[Span])>>::new();
    for (place, rank) in ranks.iter().enumerate() {
        for (series, spans) in &rank.collectives.series {
            members.entry(*series).or_default().push((place, spans));
        }
    }
    if members.is_empty() {
        return Peers::default();
    }
    let (mut waits, mut caused) = (BTreeMap::<usize, Vec<Span>>::new(), vec![0.0; ranks.len()]);
    for (_, members) in members.iter().filter(|(series, it)| series.1 != Some(PAIRWISE) && are_peers(ranks, it)) {
        for turn in 0..members[0].1.len() {
            let spans = members.iter().map(|(place, spans)| (*place, spans[turn]));
            let Some((last, own)) = spans.clone().min_by(|a, b| a.1.seconds().total_cmp(&b.1.seconds())) else { break };
            for (place, span) in spans {
                let wait = Span { start: span.start, end: span.start + (span.seconds() - own.seconds()) };
                caused[last] += ranks[place].collectives.exposed.seconds_within(wait);
                waits.entry(place).or_default().push(wait);
            }
        }
    }
    let compared = waits.len();
    for (place, waits) in waits {
        let Rank { profile, collectives, .. } = &mut ranks[place];
        let exposed = collectives.exposed.shared(&waits.into_iter().collect());
        profile.waiting_for_peers = Some(exposed.seconds() / f64::from(profile.steps.unwrap_or(1)));
    }
    let world_size = ranks.iter().filter_map(|rank| rank.world_size).max().unwrap_or(0) as usize;
    let note = match compared {
        0 if ranks.len() == 1 => {
            "One rank's trace cannot tell waiting for a peer from moving data: give all ranks'.".into()
        }
        0 => "The traces' collectives do not match, so waiting for a peer cannot be told from moving data.".into(),
        _ if compared < world_size => {
            format!("Only {compared} of {world_size} ranks are compared. Another may be later.")
        }
        _ => String::new(),
    };
    let all = total(caused.iter().copied());
    let late = caused.iter().position(|&seconds| all > 0.0 && seconds >= all * LATE_SHARE);
    Peers {
        late: late.map(|place| (place, caused[place] / all)),
        notes: Vec::from_iter((!note.is_empty()).then_some(note)),
    }
}

/// Different ranks that ran equally many of these collectives, at the same time.
fn are_peers(ranks: &[Rank], members: &[(usize, &[Span])]) -> bool {
    let (first, numbers) = (members[0], members.iter().map(|(place, _)| ranks[*place].profile.rank));
    let traced = |place: usize| ranks[place].collectives.traced;
    let is_beside = |a: Span, b: Span| a.start.max(b.start) - a.end.min(b.end) < CLOCK_TOLERANCE_SECONDS;
    members.len() > 1
        && numbers.collect::<BTreeSet<_>>().len() == members.len()
        && members
            .iter()
            .all(|(place, spans)| spans.len() == first.1.len() && is_beside(traced(*place), traced(first.0)))
}

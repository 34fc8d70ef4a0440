//! Finds the steps of a trace, by the host's clock.

use std::collections::BTreeMap;

use super::host::Host;
use super::operator_names::Role;
use super::spans::{Span, Spans, total};

#[derive(Default)]
pub struct Steps {
    /// In order. Empty if nothing marks them.
    pub spans: Vec<Span>,
    /// The profiler's number of the first.
    pub first_number: Option<u32>,
}

impl Steps {
    /// The profiler's own marks come first, then the user's annotation, and then the optimizer's updates.
    pub fn find(host: &Host) -> Steps {
        let marked = marked(host);
        if let Some(&(first, _)) = marked.first() {
            return Steps { spans: marked.iter().map(|(_, span)| *span).collect(), first_number: Some(first) };
        }
        let work = host.trace.operators.iter().filter(|operator| host.role(operator) != Role::Profiler);
        let Some(whole) = Span::around(work.map(|operator| operator.span)) else { return Steps::default() };
        let updates = updates(host);
        let spans = annotated(host, &updates, whole).unwrap_or_else(|| {
            let starts = std::iter::once(whole.start).chain(updates.iter().map(|update| update.end));
            starts.zip(&updates).map(|(start, update)| Span { start, end: update.end }).collect()
        });
        Steps { spans, first_number: None }
    }

    pub fn whole(&self) -> Option<Span> {
        Span::around(self.spans.iter().copied())
    }
}

/// A loop that ends with `profiler.step()` leaves a last mark with next to nothing in it, which is no step.
fn marked(host: &Host) -> Vec<(u32, Span)> {
    let trace = host.trace;
    let mut starts: Vec<_> = trace.operators.iter().map(|operator| operator.span.start).collect();
    starts.extend(trace.calls.iter().map(|call| call.span.start));
    starts.sort_unstable_by(f64::total_cmp);
    let events =
        |span: Span| starts.partition_point(|&it| it < span.end) - starts.partition_point(|&it| it < span.start);
    let mark =
        |operator| if let Role::Step(number) = host.role(operator) { Some((number, operator.span)) } else { None };
    let mut marks: Vec<_> = trace.operators.iter().filter_map(mark).collect();
    marks.sort_by(|a, b| a.1.start.total_cmp(&b.1.start));
    marks.dedup_by_key(|(number, _)| *number);
    if let [.., (_, before), (_, last)] = marks[..]
        && (events(last) <= 1 || events(last) * 10 < events(before))
    {
        marks.pop();
    }
    marks
}

/// Optimizers that take turns without a backward pass between them make one update.
fn updates(host: &Host) -> Vec<Span> {
    let backward = host.spans(Role::Backward);
    let mut updates: Vec<_> = host.spans(Role::Optimizer).iter().collect();
    if backward.seconds() > 0.0 {
        updates.dedup_by(|next, kept| {
            let is_same = backward.within(Span { start: kept.end, end: next.end }).next().is_none();
            kept.end = if is_same { next.end } else { kept.end };
            is_same
        });
    }
    updates
}

/// An annotation that covers most of the trace and holds each update or, without updates, is named like a step.
fn annotated(host: &Host, updates: &[Span], whole: Span) -> Option<Vec<Span>> {
    let mut by_name = BTreeMap::<u32, Vec<Span>>::new();
    host.with_role(Role::Annotation).for_each(|it| by_name.entry(it.name).or_default().push(it.span));
    let seconds = |spans: &[Span]| total(spans.iter().map(|span| span.seconds()));
    let candidates = by_name.into_iter().filter_map(|(name, mut spans)| {
        spans.sort_by(|a, b| a.start.total_cmp(&b.start));
        let name = host.trace.operator_names.get(name).text.to_ascii_lowercase();
        let fits = match updates {
            [] => name.contains("step") || name.contains("iter"),
            _ => spans.len() == updates.len() && spans.iter().zip(updates).all(|(span, it)| span.holds(it.start)),
        };
        let covered = spans.iter().copied().collect::<Spans>().seconds();
        (fits && covered > whole.seconds() / 2.0).then_some(spans)
    });
    candidates.max_by(|a, b| seconds(a).total_cmp(&seconds(b)))
}

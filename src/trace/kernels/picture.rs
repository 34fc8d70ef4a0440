//! One step, reduced to what a picture of it needs.

use std::collections::BTreeMap;

use super::Class;
use super::host::Host;
use super::operator_names::{CallKind, Role};
use super::spans::{Span, Spans};
use super::steps::Steps;
use super::work::Run;

const COLUMNS: usize = 300;

#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    pub seconds: f64,
    pub lanes: Vec<Lane>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lane {
    pub title: &'static str,
    /// A key, a title, and the share of each column that it fills. The shares of a column add up to 1 at most.
    pub layers: Vec<(&'static str, &'static str, Vec<f32>)>,
}

impl Picture {
    /// Of the step of median length, until its last kernel has ended. Without steps, of `window`.
    pub fn of(host: &Host, runs: &[Run], steps: &Steps, window: Span) -> Picture {
        let mut candidates = steps.spans.get(usize::from(steps.spans.len() > 1)..).unwrap_or_default().to_vec();
        candidates.sort_by(|a, b| a.seconds().total_cmp(&b.seconds()));
        let step = candidates.get(candidates.len().saturating_sub(1) / 2).copied().unwrap_or(window);
        let own = runs.iter().filter(|run| run.launched.is_some_and(|launched| step.holds(launched)));
        let on_device = Span::around(own.filter(|run| run.class.is_compute()).map(Run::span)).unwrap_or(step);
        // A host that is far ahead would bring the kernels of earlier steps into the picture.
        let start = if on_device.start > step.end { on_device.start } else { step.start };
        let shown = Span { start, end: step.end.max(on_device.end) };

        let mut by_class = BTreeMap::<Class, Vec<Span>>::new();
        for run in runs.iter().filter(|run| run.span().shared_seconds(shown) > 0.0) {
            by_class.entry(run.class).or_default().push(run.span());
        }
        let device = |title, wanted: fn(Class) -> bool| {
            let classes = by_class.iter().filter(|(class, _)| wanted(**class));
            lane(title, shown, classes.map(|(it, spans)| (it.into(), it.title(), spans.iter().copied().collect())))
        };
        let lanes = [
            lane("Host", shown, host_layers(host, shown.seconds() / COLUMNS as f64)),
            device("Kernels", Class::is_compute),
            device("Communication", |class| class == Class::Communication),
            device("Copies", |class| class == Class::Copies),
        ];
        Picture { seconds: shown.seconds(), lanes: lanes.into_iter().filter(|lane| !lane.layers.is_empty()).collect() }
    }
}

/// The time that Python takes between two operators is drawn as theirs.
fn host_layers(host: &Host, column: f64) -> [(&'static str, &'static str, Spans); 5] {
    let trace = host.trace;
    let waits = trace.calls.iter().filter(|call| call.kind == CallKind::Wait).map(|call| call.span);
    let is_work = |role| !matches!(role, Role::Step(_) | Role::Annotation | Role::Profiler | Role::Collector);
    let operators = trace.operators.iter().filter(|operator| is_work(host.role(operator))).map(|it| it.span);
    [
        ("waiting", "waits for the device", waits.collect()),
        ("data", "data loader", host.spans(Role::Loader)),
        ("optimizer", "optimizer", host.spans(Role::Optimizer)),
        ("backward", "backward pass", host.spans(Role::Backward).bridged(column)),
        ("forward", "forward pass and other operators", operators.collect::<Spans>().bridged(column)),
    ]
}

/// A moment goes to the first layer that has it.
fn lane(
    title: &'static str,
    shown: Span,
    layers: impl IntoIterator<Item = (&'static str, &'static str, Spans)>,
) -> Lane {
    let width = shown.seconds() / COLUMNS as f64;
    let mut free = Spans::from_iter([shown]);
    let layers = layers.into_iter().filter_map(|(key, title, spans)| {
        let own = free.shared(&spans);
        free = free.without(&own);
        let share = |column: usize| {
            let start = shown.start + column as f64 * width;
            (own.seconds_within(Span { start, end: start + width }) / width) as f32
        };
        (own.seconds() > 0.0).then(|| (key, title, (0..COLUMNS).map(share).collect()))
    });
    Lane { title, layers: layers.collect() }
}

//! Measures one trace, and keeps only what is needed to judge it beside the others.

use std::collections::BTreeMap;

use super::host::{self, Host};
use super::idle::Idle;
use super::peers::Collectives;
use super::picture::Picture;
use super::profile::{Partition, RankProfile};
use super::reader::Trace;
use super::spans::Span;
use super::steps::Steps;
use super::work::{self, Cost, Occupancy, Run};
use super::{Class, Options};
use crate::finding::Cause;
use crate::text::{self, units};

const MAX_LARGEST: usize = 10;
/// Of the kernels that a comparison with a baseline looks at.
const MAX_COMPARED: usize = 500;
/// By this share, kernels may outlast the untraced step before that is taken for a mistake.
const TOLERANCE: f64 = 0.1;

#[derive(Default)]
pub struct Rank {
    pub profile: RankProfile,
    pub world_size: Option<u32>,
    /// Also under `Communication` and `Copies`, whether they are exposed or not.
    pub costs: BTreeMap<Cause, Cost>,
    pub idle: Idle,
    pub collectives: Collectives,
    pub notes: Vec<String>,
}

pub fn measure(mut trace: Trace, file: String, place: u32, options: &Options) -> Rank {
    host::sort(&mut trace);
    let host = Host::new(&trace);
    let steps = Steps::find(&host);
    let found = (!steps.spans.is_empty()).then_some(steps.spans.len() as u32);
    let profile = RankProfile {
        rank: trace.rank.unwrap_or(place),
        file: text::shortened(&file, 256),
        steps: options.steps.or(found),
        ..RankProfile::default()
    };
    let mut rank = Rank { profile, world_size: trace.world_size, ..Rank::default() };
    match rank.busiest_device(&trace) {
        Some(device) => rank.add_device(&host, device, &steps, options),
        None if trace.calls.is_empty() => {
            rank.profile.unknown = Some("the trace has no kernels: no GPU was used, or only the CPU was traced".into());
        }
        None => {
            let reason = "the trace has calls to the GPU but no kernels: another profiler may have held the device";
            rank.profile.unknown = Some(reason.into());
        }
    }
    rank
}

impl Rank {
    fn busiest_device(&mut self, trace: &Trace) -> Option<u32> {
        let mut seconds = BTreeMap::<u32, f64>::new();
        for activity in &trace.activities {
            *seconds.entry(activity.device).or_default() += activity.span.seconds();
        }
        let (&device, _) = seconds.iter().filter(|(_, seconds)| **seconds > 0.0).max_by(|a, b| a.1.total_cmp(b.1))?;
        if seconds.len() > 1 {
            self.notes.push(format!("The trace has {} devices. Only the busiest, {device}, is shown.", seconds.len()));
        }
        let listed = trace.devices.iter().find(|listed| listed.id == Some(device)).or(trace.devices.first());
        let name = listed.and_then(|listed| listed.name.as_deref()).filter(|name| !name.is_empty());
        self.profile.device = name.map(|name| text::shortened(name, 80));
        Some(device)
    }

    fn add_device(&mut self, host: &Host, device: u32, steps: &Steps, options: &Options) {
        let mut runs = work::runs(host, device, steps.whole());
        let mut on_host = steps.whole();
        if !runs.iter().any(|run| run.is_in_steps && run.span().seconds() > 0.0) {
            // The marks have nothing to do with the device's work.
            runs.iter_mut().for_each(|run| run.is_in_steps = true);
            (on_host, self.profile.steps) = (None, options.steps);
        }
        let own: Vec<&Run> = runs.iter().filter(|run| run.is_in_steps).collect();
        let whole = Span::around(runs.iter().map(Run::span)).unwrap_or_default();
        let on_device = Span::around(own.iter().map(|run| run.span())).unwrap_or_default();
        // The slower of the two sets the pace. The host's time also has a wait before the first kernel.
        let window = on_host.filter(|on_host| on_host.seconds() > on_device.seconds()).unwrap_or(on_device);
        let count = f64::from(self.profile.steps.unwrap_or(1));
        let occupancy = Occupancy::of(own.iter().copied());
        let traced_step = occupancy.partition(window.seconds()).divided(count);

        self.profile.traced = Some(Occupancy::of(runs.iter()).partition(whole.seconds()));
        self.profile.traced_step = Some(traced_step);
        self.profile.step = options.step_seconds.and_then(|seconds| self.untraced(traced_step, seconds));
        self.add_kernels(host, &own, count, options);
        self.profile.picture = Some(Picture::of(host, &runs, steps, window));
        self.idle = Idle::explain(host, &runs, steps, window, count);
        self.collectives = Collectives::of(host, &own, occupancy.communication, steps.first_number, window);
    }

    fn add_kernels(&mut self, host: &Host, runs: &[&Run], count: f64, options: &Options) {
        let profile = &mut self.profile;
        let mut by_cause = BTreeMap::<Cause, Vec<&Run>>::new();
        for &run in runs {
            *profile.kernels.entry(run.class).or_default() += run.span().seconds() / count;
            let cause = match run.class {
                Class::Communication => Some(Cause::Communication),
                Class::Copies => Some(Cause::Copies),
                _ => run.cause(),
            };
            cause.into_iter().for_each(|cause| by_cause.entry(cause).or_default().push(run));
        }
        self.costs = by_cause.into_iter().map(|(cause, runs)| (cause, Cost::of(host, &runs, count))).collect();
        profile.launches = Some(runs.len() as f64 / count);
        profile.compared = work::kernels(host, runs.iter().copied(), count).into_iter().take(MAX_COMPARED).collect();
        profile.largest = profile.compared.iter().take(MAX_LARGEST).cloned().collect();
        let peak = |precision: &str| (options.peak)(options.device.or(profile.device.as_deref())?, precision);
        [profile.rates, profile.products] = work::rates(host, runs, count, peak);
        profile.products.truncate(MAX_LARGEST);
    }

    /// Tracing does not change how long kernels take, but for collectives, which wait for peers that it has slowed.
    fn untraced(&mut self, traced: Partition, seconds: f64) -> Option<Partition> {
        let (given, own) = (units::brief(seconds), traced.compute + traced.exposed_copies);
        self.profile.steps?;
        if own > seconds * (1.0 + TOLERANCE) {
            let own = units::brief(own);
            self.notes.push(format!("The untraced step of {given} is not used: a traced step has {own} of kernels."));
            return None;
        }
        if seconds > traced.seconds() * (1.0 + TOLERANCE) {
            let traced = units::brief(traced.seconds());
            self.notes.push(format!(
                "The untraced step of {given} is longer than the traced one of {traced}. The trace cannot say why."
            ));
        }
        let exposed_communication = traced.exposed_communication.min(seconds - own).max(0.0);
        Some(Partition { exposed_communication, ..traced }.filled_to(seconds))
    }
}

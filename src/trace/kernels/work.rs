//! The device's work: each kernel with what launched it, and sums of them.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::host::{Context, Host};
use super::kernel_names::{Class, KernelName};
use super::products::Product;
use super::profile::{Kernel, Partition, Rate};
use super::reader::Activity;
use super::spans::{Span, Spans, total};
use crate::finding::Cause;

/// A kernel, a copy or a fill.
pub struct Run<'a> {
    pub activity: &'a Activity,
    pub name: &'a KernelName,
    pub class: Class,
    pub launched: Option<f64>,
    pub context: Context,
    pub product: Option<&'a Product>,
    /// It belongs to a step of this trace, and not to one before or after.
    pub is_in_steps: bool,
}

/// In the order of their starts. `steps` is by the host's clock.
pub fn runs<'a>(host: &Host<'a>, device: u32, steps: Option<Span>) -> Vec<Run<'a>> {
    let trace = host.trace;
    let new = |activity: &'a Activity| {
        let (name, launch) = (trace.kernel_names.get(activity.name), host.launch(activity.correlation));
        let context = launch.map(|call| host.context(call)).unwrap_or_default();
        let product = context.product.and_then(|at| trace.products.get(host.operator(at).detail?).as_ref());
        let class = match (name.class, product) {
            (Class::Communication | Class::Copies, _) => name.class,
            (Class::Other, _) if context.collective.is_some() => Class::Communication,
            _ if context.in_optimizer => Class::Optimizer,
            (class, Some(product)) if class.multiplies() || class == Class::Other => product.class,
            (class, _) => class,
        };
        let launched = launch.map(|call| call.span.start);
        Run { activity, name, class, launched, context, product, is_in_steps: true }
    };
    let mut runs: Vec<_> = trace.activities.iter().filter(|activity| activity.device == device).map(new).collect();
    let Some(steps) = steps else { return runs };
    // A stream keeps its order. So what has no launch, and runs before all that has one, is left from an earlier step.
    let mut first_launched = HashMap::new();
    for run in runs.iter().filter(|run| run.launched.is_some()) {
        first_launched.entry(run.activity.stream).or_insert(run.activity.span.start);
    }
    for run in &mut runs {
        let start = run.activity.span.start;
        run.is_in_steps = match run.launched {
            Some(launched) => steps.holds(launched),
            None => start >= first_launched.get(&run.activity.stream).copied().unwrap_or(steps.start),
        };
    }
    runs
}

impl Run<'_> {
    pub fn span(&self) -> Span {
        self.activity.span
    }

    /// Of the products' operands, as the peak is chosen.
    fn precision(&self) -> Option<&'static str> {
        match self.product.and_then(|product| product.precision) {
            Some("fp32") | None => self.name.wide_precision.or_else(|| self.product?.precision),
            known => known,
        }
    }

    /// What there is to gain in it. Each run has one such cause at most, so that the findings do not overlap.
    pub fn cause(&self) -> Option<Cause> {
        let is_odd = self.name.is_unaligned || self.product.is_some_and(|product| product.odd_size.is_some());
        match self.class {
            Class::Communication | Class::Copies => None,
            Class::Optimizer => Some(Cause::Optimizer),
            _ if self.context.is_recomputed => Some(Cause::Recomputation),
            _ if self.context.in_unfused_attention => Some(Cause::UnfusedAttention),
            Class::Matmul if is_odd => Some(Cause::Unaligned),
            class if class.multiplies() && matches!(self.precision(), Some("fp32" | "tf32")) => Some(Cause::Precision),
            Class::MemoryBound => Some(Cause::MemoryBound),
            _ => None,
        }
    }
}

/// The moments of each kind of work. A moment belongs to the first kind that runs in it, on any stream.
pub struct Occupancy {
    pub compute: Spans,
    pub communication: Spans,
    pub copies: Spans,
}

impl Occupancy {
    pub fn of<'a>(runs: impl Iterator<Item = &'a Run<'a>> + Clone) -> Occupancy {
        let of = |wanted: fn(Class) -> bool| runs.clone().filter(|run| wanted(run.class)).map(Run::span).collect();
        let compute: Spans = of(Class::is_compute);
        let [communication, copies]: [Spans; 2] = [of(|it| it == Class::Communication), of(|it| it == Class::Copies)];
        let copies = copies.without(&compute).without(&communication);
        Occupancy { communication: communication.without(&compute), copies, compute }
    }

    /// What is left of `seconds` is idle.
    pub fn partition(&self, seconds: f64) -> Partition {
        let [compute, exposed_communication, exposed_copies] =
            [&self.compute, &self.communication, &self.copies].map(Spans::seconds);
        Partition { compute, exposed_communication, exposed_copies, idle: 0.0 }.filled_to(seconds)
    }
}

/// By the name that is shown, the longest first, for one of `steps`.
pub fn kernels<'a>(host: &Host, runs: impl Iterator<Item = &'a Run<'a>>, steps: f64) -> Vec<Kernel> {
    let mut sums = BTreeMap::<(&str, Class), (f64, f64, BTreeMap<Option<&str>, f64>)>::new();
    for run in runs {
        let (calls, seconds, operators) = sums.entry((&run.name.shown, run.class)).or_default();
        *calls += 1.0;
        *seconds += run.span().seconds();
        *operators.entry(run.context.called.map(|place| host.name(place))).or_default() += run.span().seconds();
    }
    let mut kernels = Vec::new();
    for ((name, class), (calls, seconds, operators)) in sums {
        let operator = operators.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).and_then(|(name, _)| name);
        let operator = operator.map(Into::into);
        kernels.push(Kernel { name: name.into(), class, operator, calls: calls / steps, seconds: seconds / steps });
    }
    kernels.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    kernels
}

/// The rates by class and precision, and by operator and shape as well. Both have the longest first.
/// An operator's time is that of all its kernels, also of those that only rearrange its operands.
pub fn rates(host: &Host, runs: &[&Run], steps: f64, peak: impl Fn(&str) -> Option<f64>) -> [Vec<Rate>; 2] {
    let mut precisions = HashMap::new();
    for run in runs.iter().filter(|run| run.name.class.multiplies() || run.class.multiplies()) {
        if let Some(place) = run.context.product {
            let precision = precisions.entry(place).or_insert(run.precision());
            *precision = run.precision().filter(|it| *it == "tf32").or(*precision);
        }
    }
    [false, true].map(|by_shape| {
        let (mut sums, mut counted) = (BTreeMap::<_, [f64; 3]>::new(), HashSet::new());
        for run in runs {
            let Some((place, product)) = run.context.product.zip(run.product) else { continue };
            let Some(&precision) = precisions.get(&place) else { continue };
            let shape = by_shape.then(|| (host.name(place), product.shape.as_str()));
            let [calls, seconds, flops] = sums.entry((product.class, precision, shape)).or_default();
            *seconds += run.span().seconds();
            if counted.insert(place) {
                (*calls, *flops) = (*calls + 1.0, *flops + product.flops);
            }
        }
        let sums = sums.into_iter().filter(|(_, [_, seconds, _])| *seconds >= 1e-9);
        let mut rates: Vec<_> = sums
            .map(|((class, precision, shape), [calls, seconds, flops])| Rate {
                class,
                precision: precision.map(Into::into),
                operator: shape.map(|(operator, _)| operator.into()),
                shape: shape.map(|(_, shape)| shape.into()),
                calls: calls / steps,
                seconds: seconds / steps,
                flops_per_second: flops / seconds,
                // Above the peak, the kernel ran in another precision or skipped work that the shapes do not show.
                peak_flops_per_second: precision.and_then(&peak).filter(|peak| flops / seconds <= *peak),
            })
            .collect();
        rates.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        rates
    })
}

/// The runs that share a cause, for one step.
#[derive(Default)]
pub struct Cost {
    /// In which at least one of them runs.
    pub seconds: f64,
    pub launches: f64,
    pub largest: Vec<Kernel>,
    /// The share of their time in kernels that treat many tensors at once.
    pub batched_share: f64,
    pub tf32_share: f64,
    /// Of the longest product that has one.
    pub odd_size: Option<u64>,
}

impl Cost {
    pub fn of(host: &Host, runs: &[&Run], steps: f64) -> Cost {
        let seconds_where = |wanted: &dyn Fn(&Run) -> bool| {
            total(runs.iter().filter(|run| wanted(run)).map(|run| run.span().seconds()))
        };
        let all = seconds_where(&|_| true).max(f64::MIN_POSITIVE);
        let odd_sizes = runs.iter().filter_map(|run| Some((run.product?.odd_size?, run.span().seconds())));
        Cost {
            seconds: runs.iter().map(|run| run.span()).collect::<Spans>().seconds() / steps,
            launches: runs.len() as f64 / steps,
            largest: kernels(host, runs.iter().copied(), steps).into_iter().take(3).collect(),
            batched_share: seconds_where(&|run| run.name.is_batched) / all,
            tf32_share: seconds_where(&|run| run.precision() == Some("tf32")) / all,
            odd_size: odd_sizes.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(size, _)| size),
        }
    }
}

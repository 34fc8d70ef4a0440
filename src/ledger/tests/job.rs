//! A simulated job that reports the parts of its steps. Its healthy step is one that was measured on an H200.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use serde_json::{Value, json};

use super::{Bench, merged};
use crate::finding::Cause;
use crate::ledger::{DeviceSample, Input, StepPart};
use crate::protocol::{Measure, Message, Report};

/// What one rank needs for a step, without its waits for others. Times are in milliseconds.
#[derive(Clone, Copy)]
pub struct Step {
    pub data: f64,
    pub forward: f64,
    pub backward: f64,
    pub optimizer: f64,
    pub generation: f64,
    pub between: f64,
    pub checkpoint: f64,
    /// Of the device.
    pub idle: f64,
    pub gc: f64,
    pub cpu_wait: f64,
    pub compiling: f64,
    pub allocator_calls: f64,
    pub recomputes: bool,
    pub bits: f64,
    pub tokens: f64,
    pub slots: f64,
    pub length: f64,
    pub processes: u32,
    /// The work of another process on the matrix units, over that of the run.
    pub foreign_work: f64,
}

/// 83 ms, of which kernels take 77, at an MFU of 25.4%.
pub const HEALTHY: Step = Step {
    data: 0.2,
    forward: 29.0,
    backward: 48.0,
    optimizer: 5.0,
    generation: 0.0,
    between: 0.8,
    checkpoint: 0.0,
    idle: 6.0,
    gc: 0.1,
    cpu_wait: 0.2,
    compiling: 0.0,
    allocator_calls: 0.0,
    recomputes: false,
    bits: 16.0,
    tokens: 8192.0,
    slots: 8192.0,
    length: 2048.0,
    processes: 1,
    foreign_work: 0.0,
};
const FLOPS_PER_TOKEN: f64 = 2.545e9;
const PEAK: f64 = 989e12;
const SAMPLING_SECONDS: f64 = 0.5;

/// The slowdowns that were planted on that H200, each with its cause, and with its finding where it is there from the
/// start. The step and the forward pass were measured. The rest is what the slowdown implies.
#[rustfmt::skip]
pub const H200: [(&str, Step, Cause, Option<Cause>); 12] = [
    ("the loader sleeps", Step { data: 53.2, idle: 59.0, ..HEALTHY }, Cause::DataWait, Some(Cause::DataWait)),
    ("logging", Step { forward: 28.0, between: 27.8, idle: 32.0, ..HEALTHY }, Cause::BetweenSteps, Some(Cause::BetweenSteps)),
    ("item() in each layer", Step { forward: 52.0, idle: 29.0, ..HEALTHY }, Cause::Forward, Some(Cause::LaunchBound)),
    ("gc.collect()", Step { forward: 30.0, between: 365.8, gc: 385.0, idle: 372.0, ..HEALTHY }, Cause::GarbageCollection, Some(Cause::GarbageCollection)),
    ("empty_cache()", Step { forward: 77.0, between: 34.8, allocator_calls: 120.0, idle: 88.0, ..HEALTHY }, Cause::Allocator, Some(Cause::Allocator)),
    ("math attention", Step { forward: 87.0, backward: 112.0, idle: 2.0, ..HEALTHY }, Cause::Backward, None),
    ("unfused AdamW", Step { forward: 31.0, optimizer: 40.0, idle: 28.0, ..HEALTHY }, Cause::Optimizer, Some(Cause::Optimizer)),
    ("a copy to the host", Step { forward: 35.0, between: 25.8, idle: 37.0, ..HEALTHY }, Cause::BetweenSteps, Some(Cause::BetweenSteps)),
    ("checkpointing", Step { forward: 44.0, backward: 98.0, recomputes: true, idle: 44.0, ..HEALTHY }, Cause::Recomputation, Some(Cause::Recomputation)),
    ("another process", Step { forward: 58.0, backward: 96.0, optimizer: 10.0, idle: 0.0, processes: 2, foreign_work: 2.3, ..HEALTHY }, Cause::SharedDevice, Some(Cause::SharedDevice)),
    ("busy neighbours", Step { forward: 280.0, backward: 380.0, optimizer: 30.0, between: 8.8, cpu_wait: 559.0, idle: 622.0, ..HEALTHY }, Cause::HostContention, Some(Cause::HostContention)),
    ("autocast off", Step { forward: 155.0, backward: 322.0, bits: 32.0, idle: 1.0, ..HEALTHY }, Cause::Precision, None),
];

pub struct Job {
    pub bench: Bench,
    pub random: StdRng,
    /// Of each part.
    pub noise: f64,
    /// Where a rank waits for those that are slow before the backward pass.
    pub collective: StepPart,
    pub has_nvml: bool,
    ranks: Vec<(u64, Report, Value)>,
    /// Since the last sample: seconds, and each rank's idle seconds and FLOPs.
    unsampled: (f64, Vec<(f64, f64)>),
}

impl Job {
    pub fn new(ranks: usize, seed: u64, hello: Value) -> Job {
        let mut bench = Bench::default();
        let start = |rank| {
            let device = json!({"name": "NVIDIA H200", "uuid": format!("GPU-{rank}")});
            let base = json!({"rank": rank, "world_size": ranks, "log_every": 3, "flops_per_token": FLOPS_PER_TOKEN, "device": device});
            let hello = merged(base, hello.clone());
            (bench.start(hello.clone()), Report::default(), hello["device"]["uuid"].clone())
        };
        let (ranks, unsampled) = ((0..ranks).map(start).collect(), (0.0, vec![(0.0, 0.0); ranks]));
        let random = StdRng::seed_from_u64(seed);
        Job { bench, random, noise: 0.02, collective: StepPart::Backward, has_nvml: true, ranks, unsampled }
    }

    pub fn of(ranks: usize) -> Job {
        Job::new(ranks, 0, json!({}))
    }

    pub fn keep(&mut self, steps: u64, step: Step) -> &mut Job {
        self.train(steps, |_, _| step)
    }

    /// One rank takes such steps, and the others healthy ones.
    pub fn keep_on(&mut self, rank: usize, steps: u64, step: Step) -> &mut Job {
        self.train(steps, |_, number| if number == rank { step } else { HEALTHY })
    }

    /// `step_of` is given the number of the step within this call, and the rank.
    pub fn train(&mut self, steps: u64, mut step_of: impl FnMut(u64, usize) -> Step) -> &mut Job {
        for number in 0..steps {
            let steps: Vec<_> = (0..self.ranks.len()).map(|rank| step_of(number, rank)).collect();
            let mut scatter = |ms: f64| ms / 1e3 * (self.noise * self.random.sample::<f64, _>(StandardNormal)).exp();
            let parts = |it: &Step| {
                [it.data, it.forward, it.backward, it.optimizer, it.generation, it.between].map(&mut scatter)
            };
            let parts: Vec<_> = steps.iter().map(parts).collect();
            let own = |rank: usize| parts[rank].iter().sum::<f64>() + steps[rank].checkpoint / 1e3;
            let seconds = (0..steps.len()).map(own).fold(0.0, f64::max);
            self.bench.wait(seconds);
            self.sample(seconds, &steps);
            for (rank, step) in steps.iter().enumerate() {
                let mut waiting = parts[rank];
                let late = |part: StepPart| {
                    parts.iter().map(|peer| peer[part as usize] - waiting[part as usize]).fold(0.0, f64::max)
                };
                // A collective in the forward pass comes before the peers' passes, which are waited for in the backward one.
                let passes = if self.collective == StepPart::Forward {
                    late(StepPart::Forward) + late(StepPart::Backward)
                } else {
                    0.0
                };
                let passes = passes.min(seconds - own(rank));
                waiting[StepPart::Backward as usize] += passes;
                waiting[self.collective as usize] += seconds - own(rank) - passes;
                self.report(rank, seconds, step, waiting);
            }
        }
        self
    }

    /// Of each regression: its cause and its rank.
    pub fn blames(&self) -> Vec<(Cause, Option<u32>)> {
        self.bench.run().regressions.iter().map(|it| (it.cause, it.rank)).collect()
    }

    pub fn kinds(&self) -> Vec<Cause> {
        self.bench.run().findings.iter().map(|it| it.kind).collect()
    }

    fn report(&mut self, rank: usize, seconds: f64, step: &Step, parts: [f64; 6]) {
        let (connection, totals, _) = &mut self.ranks[rank];
        (totals.step, totals.t) = (totals.step + 1, totals.t + seconds);
        let counts = [&mut totals.tokens, &mut totals.slots, &mut totals.length_squares];
        for (total, more) in counts.into_iter().zip([step.tokens, step.slots, step.tokens * step.length]) {
            *total.get_or_insert_default() += more;
        }
        let others = [
            (Measure::GarbageCollection, step.gc / 1e3),
            (Measure::CpuWait, step.cpu_wait / 1e3),
            (Measure::Compiling, step.compiling / 1e3),
            (Measure::Compilations, f64::from(step.compiling > 0.0)),
            (Measure::AllocatorCalls, step.allocator_calls),
            (Measure::RecomputedSteps, f64::from(step.recomputes)),
            (Measure::PrecisionBits, step.bits),
        ];
        for (measure, more) in StepPart::all().map(StepPart::measure).zip(parts).chain(others) {
            *totals.measured[measure].get_or_insert_default() += more;
        }
        *totals.paused.entry("checkpoint".into()).or_default() += step.checkpoint / 1e3;
        let message = Message::Step(totals.clone());
        self.bench.handle(Input::Message { connection: *connection, message }).unwrap();
    }

    fn sample(&mut self, seconds: f64, steps: &[Step]) {
        let (interval, sums) = &mut self.unsampled;
        *interval += seconds;
        for ((idle, flops), step) in sums.iter_mut().zip(steps) {
            *idle += step.idle / 1e3;
            *flops += 1.1 * step.slots * FLOPS_PER_TOKEN * (1.0 + step.foreign_work);
        }
        if *interval >= SAMPLING_SECONDS && self.has_nvml {
            let interval = std::mem::take(interval);
            let sample = |(rank, (idle, flops)): (usize, (f64, f64))| DeviceSample {
                index: rank as u32,
                uuid: self.ranks[rank].2.as_str().map(String::from),
                interval,
                ofu: Some(flops / PEAK / interval),
                idle: Some((idle / interval).min(1.0)),
                processes: Some(steps[rank].processes),
                ..DeviceSample::default()
            };
            let samples = sums.iter_mut().map(std::mem::take).enumerate().map(sample).collect();
            self.bench.handle(Input::Devices(samples)).unwrap();
        }
    }
}

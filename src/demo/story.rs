//! What happens to the simulated job, step by step. The story takes about a minute, and then repeats.

use super::gpus::{Load, THROTTLED_SLOWNESS};
use crate::protocol::{Measure, Report};

pub const RANKS: usize = 8;
pub const SEQ_LEN: f64 = 2048.0;
pub const LOG_EVERY: u64 = 3;
/// One sequence of Llama 3.1 8B on an H100, at an MFU of about 41%.
const STEP_SECONDS: f64 = 0.235;
/// What the hardware counts of such a step.
const OFU: f64 = 0.435;
/// The shares of such a step that these parts take, the backward pass having the rest, and what a collection adds.
const FORWARD: f64 = 0.32;
const OPTIMIZER: f64 = 0.05;
const LOOP: f64 = 0.01;
const COLLECTION: f64 = 0.5;
const WARMUP_SECONDS: f64 = 1.0;
/// How far a step's time strays, on all ranks together and on each by itself.
const JOB_NOISE: f64 = 0.025;
const RANK_NOISE: f64 = 0.012;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scene {
    Healthy,
    SlowLoader { rank: usize },
    Straggler { rank: usize },
    Padding,
    Collecting { rank: usize },
    Overheated { rank: usize },
}

/// Each scene, for how many steps, and the pause that follows it.
const STORY: [(Scene, u64, Option<&str>); 13] = [
    (Scene::Healthy, 27, Some("eval")),
    (Scene::Healthy, 18, None),
    (Scene::SlowLoader { rank: 3 }, 21, None),
    (Scene::Healthy, 12, Some("checkpoint")),
    (Scene::Healthy, 9, None),
    (Scene::Collecting { rank: 2 }, 21, None),
    (Scene::Healthy, 21, None),
    (Scene::Straggler { rank: 5 }, 21, None),
    (Scene::Healthy, 21, None),
    (Scene::Padding, 21, None),
    (Scene::Healthy, 21, None),
    (Scene::Overheated { rank: 6 }, 21, None),
    (Scene::Healthy, 21, None),
];
const PAUSE_SECONDS: f64 = 1.5;

/// The running totals of every rank, and what its GPU has just done.
pub struct Job {
    pub reports: [Report; RANKS],
    pub loads: [Load; RANKS],
    random: fastrand::Rng,
}

impl Job {
    pub fn new() -> Job {
        Job { reports: Default::default(), loads: Default::default(), random: fastrand::Rng::with_seed(0) }
    }

    /// Lives through the pause that has begun, or else through one step. Returns how many seconds that takes.
    pub fn advance(&mut self) -> f64 {
        let seconds = if self.reports[0].pause.is_some() { self.pause() } else { self.step() };
        self.reports.iter_mut().for_each(|report| report.t += seconds);
        seconds
    }

    fn pause(&mut self) -> f64 {
        for report in &mut self.reports {
            if let Some(name) = report.pause.take() {
                *report.paused.entry(name).or_default() += PAUSE_SECONDS;
            }
        }
        self.loads = Default::default();
        PAUSE_SECONDS
    }

    fn step(&mut self) -> f64 {
        let step = self.reports[0].step;
        let (scene, pause) = scene_at(step);
        let mut stray = |noise: f64| 1.0 + noise * (2.0 * self.random.f64() - 1.0);
        let usual = STEP_SECONDS * stray(JOB_NOISE);
        let (mut waits, mut needed) = ([0.0; RANKS], [0.0; RANKS]);
        for (rank, report) in self.reports.iter_mut().enumerate() {
            let slowness = match scene {
                Scene::Straggler { rank: slow } if slow == rank => 1.2,
                Scene::Overheated { rank: hot } if hot == rank => THROTTLED_SLOWNESS,
                _ => 1.0,
            };
            let compute = usual * slowness * stray(RANK_NOISE);
            let wait = STEP_SECONDS * if scene == (Scene::SlowLoader { rank }) { 0.32 } else { 0.01 };
            let tokens = if scene == Scene::Padding { SEQ_LEN * 0.75 } else { SEQ_LEN };
            let collecting = if scene == (Scene::Collecting { rank }) { STEP_SECONDS * COLLECTION } else { 0.0 };
            add(&mut report.tokens, tokens);
            add(&mut report.slots, SEQ_LEN);
            add(&mut report.length_squares, tokens * tokens);
            add(&mut report.measured[Measure::DataWait], wait);
            add(&mut report.measured[Measure::Forward], compute * FORWARD);
            add(&mut report.measured[Measure::Backward], compute * (1.0 - FORWARD - OPTIMIZER - LOOP));
            add(&mut report.measured[Measure::Optimizer], compute * OPTIMIZER);
            add(&mut report.measured[Measure::BetweenSteps], compute * LOOP + collecting);
            add(&mut report.measured[Measure::GarbageCollection], collecting);
            report.step += 1;
            report.pause = pause.map(String::from);
            (waits[rank], needed[rank]) = (wait + collecting, compute + wait + collecting);
        }
        let seconds = if step == 0 { WARMUP_SECONDS } else { needed.into_iter().fold(0.0, f64::max) };
        for (report, needed) in self.reports.iter_mut().zip(needed) {
            add(&mut report.measured[Measure::Backward], seconds - needed);
        }
        // A GPU that waits for the others spins in a collective, and so looks busy.
        self.loads = std::array::from_fn(|rank| Load {
            busy: 1.0 - waits[rank] / seconds,
            ofu: OFU * STEP_SECONDS / seconds,
            overheated: scene == Scene::Overheated { rank },
        });
        seconds
    }
}

fn add(total: &mut Option<f64>, amount: f64) {
    *total.get_or_insert_default() += amount;
}

/// The scene of the step after `done` steps, and the pause that follows that step.
fn scene_at(done: u64) -> (Scene, Option<&'static str>) {
    let mut left = done % STORY.iter().map(|(_, steps, _)| steps).sum::<u64>();
    for (scene, steps, pause) in STORY {
        if left < steps {
            return (scene, if left + 1 == steps { pause } else { None });
        }
        left -= steps;
    }
    (Scene::Healthy, None)
}

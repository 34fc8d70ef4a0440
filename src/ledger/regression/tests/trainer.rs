//! A simulated rank, whose reports reach the detector as they do in a run.

use rand::RngExt;
use rand::rngs::StdRng;
use rand_distr::StandardNormal;
use serde_json::json;

use crate::finding::Cause;
use crate::ledger::memory::Identity;
use crate::ledger::node::Node;
use crate::ledger::rank::Rank;
use crate::ledger::regression::{Detector, Regression, Rules};
use crate::protocol::{self, Measure, Message, Report};

/// What a step does. At a `pace` of 1, without padding or waits, MFU is 40%.
#[derive(Clone, Copy)]
pub struct Step {
    /// How many times as long as usual its work takes.
    pub pace: f64,
    /// In usual steps.
    pub wait: f64,
    /// In usual batches.
    pub batch: f64,
    pub fill: f64,
    pub length: f64,
}

pub const HEALTHY: Step = Step { pace: 1.0, wait: 0.0, batch: 1.0, fill: 1.0, length: 2000.0 };

pub fn slower(pace: f64) -> Step {
    Step { pace, ..HEALTHY }
}

pub fn waits(wait: f64) -> Step {
    Step { wait, ..HEALTHY }
}

pub struct Trainer {
    pub detector: Detector,
    pub rules: Rules,
    pub random: StdRng,
    pub step_seconds: f64,
    pub totals: Report,
    noise: f64,
    rank: Rank,
}

fn rank(log_every: u64, first_step: u64) -> Rank {
    let hello = json!({
        "type": "hello", "v": 1, "run": "r", "log_every": log_every, "first_step": first_step, "warmup_steps": 0,
        "flops_per_token": 50e9, "device": {"peak_tflops": 1000},
    });
    let Ok(Message::Hello(hello)) = protocol::parse(hello.to_string().as_bytes()) else { panic!("not a hello") };
    let mut rank = Rank::new(0.0, 0, &hello, Identity::of(&hello), &Node::default());
    rank.report(0.0, &Report { step: first_step, ..Report::default() }).unwrap();
    rank
}

impl Trainer {
    /// Its steps take 4 s, and scatter by `noise` of that.
    pub fn new(random: StdRng, log_every: u64, noise: f64) -> Trainer {
        let (detector, rules, totals) = Default::default();
        Trainer { detector, rules, random, step_seconds: 4.0, totals, noise, rank: rank(log_every, 0) }
    }

    pub fn restart_from(&mut self, step: u64) {
        self.rank = rank(self.rank.hello.log_every, step);
        self.totals = Report { step, ..Report::default() };
        self.detector.restart();
    }

    /// `step_of` is given the number of the step within this call. To be quick, it reports at most every ten steps.
    pub fn train(&mut self, steps: u64, mut step_of: impl FnMut(u64, &mut StdRng) -> Step) -> &mut Trainer {
        for number in 0..steps {
            let Step { pace, wait, batch, fill, length } = step_of(number, &mut self.random);
            let scatter = (self.noise * self.random.sample::<f64, _>(StandardNormal)).exp();
            let (totals, slots) = (&mut self.totals, 8000.0 * self.step_seconds * batch);
            totals.step += 1;
            totals.t += self.step_seconds * (batch * pace * scatter + wait);
            *totals.tokens.get_or_insert_default() += slots * fill;
            *totals.slots.get_or_insert_default() += slots;
            *totals.length_squares.get_or_insert_default() += slots * fill * length;
            *totals.measured[Measure::DataWait].get_or_insert_default() += self.step_seconds * wait;
            if totals.step.is_multiple_of(self.rank.hello.log_every.min(10)) {
                self.rank.report(totals.t, totals).unwrap();
                self.rank.book_next(false);
                self.detector.note(totals.t, &mut self.rank);
                self.detector.judge(totals.t, self.rules);
            }
        }
        self
    }

    pub fn keep(&mut self, steps: u64, step: Step) -> &mut Trainer {
        self.train(steps, |_, _| step)
    }

    pub fn regressions(&self) -> Vec<Regression> {
        self.detector.regressions().cloned().collect()
    }

    /// Whether the regressions so far have these causes, and are open or not.
    pub fn told(&self, expected: &[(Cause, bool)]) -> bool {
        let is_so =
            self.detector.regressions().map(|it| (it.cause, it.ended_step.is_none())).eq(expected.iter().copied());
        if !is_so {
            let told: Vec<_> = self.detector.regressions().map(|it| (it.cause, it.step, it.ended_step)).collect();
            println!("  at step {}: {told:?}", self.totals.step);
        }
        is_so
    }
}

//! Causes, from reports to the sentence.

use serde_json::json;

use crate::finding::Cause;
use crate::ledger::regression::Regression;
use crate::ledger::tests::{Bench, assert_near};
use crate::ledger::{DeviceSample, Input, Settings};

/// What one rank does in a step.
#[derive(Clone, Copy)]
struct Step {
    tokens: f64,
    slots: f64,
    length: f64,
    wait: f64,
    forward: f64,
    clock: f64,
}

const HEALTHY: Step = Step { tokens: 8000.0, slots: 8000.0, length: 2000.0, wait: 0.01, forward: 0.3, clock: 1.6e9 };

/// Four ranks in two pipeline stages, a window to each step.
struct Job {
    bench: Bench,
    connections: Vec<u64>,
    step: u64,
    t: f64,
    eval: f64,
    totals: [[f64; 5]; 4],
}

impl Job {
    fn new(bench: Bench) -> Job {
        let mut job = Job { bench, connections: Vec::new(), step: 0, t: 0.0, eval: 0.0, totals: Default::default() };
        job.restart();
        job
    }

    fn healthy() -> Job {
        let mut job = Job::new(Bench::default());
        job.train(20, 1.0, |_| HEALTHY);
        job
    }

    fn restart(&mut self) {
        self.connections.drain(..).for_each(|connection| self.bench.disconnect(connection));
        (self.t, self.eval, self.totals) = Default::default();
        for rank in 0..4 {
            self.connections.push(self.bench.start(json!({
                "rank": rank, "world_size": 4, "log_every": 1, "first_step": self.step, "flops_per_token": 100e9,
                "parallel": {"pp": 2, "stage": rank / 2}, "device": {"peak_tflops": 1000, "uuid": format!("GPU-{rank}")},
            })));
        }
    }

    fn train(&mut self, steps: u64, seconds: f64, step_of: impl Fn(usize) -> Step) {
        for _ in 0..steps {
            (self.step, self.t) = (self.step + 1, self.t + seconds);
            self.bench.wait(seconds);
            let sample = |rank: usize| DeviceSample {
                uuid: Some(format!("GPU-{rank}")),
                interval: 0.5,
                clock_hertz: Some(step_of(rank).clock),
                ..DeviceSample::default()
            };
            self.bench.handle(Input::Devices((0..4).map(sample).collect())).unwrap();
            for (rank, totals) in self.totals.iter_mut().enumerate() {
                let Step { tokens, slots, length, wait, forward, .. } = step_of(rank);
                // The last stage also has the output head.
                let forward = if rank < 2 { forward } else { forward * 1.5 };
                totals
                    .iter_mut()
                    .zip([tokens, slots, tokens * length, wait, forward])
                    .for_each(|(sum, more)| *sum += more);
                let [tokens, slots, squares, wait, forward] = *totals;
                let totals = json!({"tokens": tokens, "slots": slots, "length_squares": squares, "data_wait": wait, "forward": forward, "paused": {"eval": self.eval}});
                self.bench.report(self.connections[rank], self.step, self.t, totals);
            }
        }
    }

    fn regression(&self) -> Option<Regression> {
        self.bench.run().regression().cloned()
    }
}

fn regression_of(seconds: f64, step_of: impl Fn(usize) -> Step) -> Regression {
    let mut job = Job::healthy();
    job.train(5, seconds, step_of);
    job.regression().unwrap()
}

fn only(culprit: usize, step: Step) -> impl Fn(usize) -> Step {
    move |rank| if rank == culprit { step } else { HEALTHY }
}

#[test]
fn a_starved_rank_is_named_in_a_sentence() {
    let regression = regression_of(1.25, only(3, Step { wait: 0.26, ..HEALTHY }));
    assert_eq!((regression.cause, regression.rank, regression.step), (Cause::DataWait, Some(3), 21));
    let sentence = "MFU fell from 40% to 32% at step 21: rank 3 waits for data 20.8% of the time, up from 1%";
    assert_eq!(regression.summary, sentence);
}

#[test]
fn each_cause_is_told_from_the_others() {
    let blame = |regression: Regression| (regression.cause, regression.rank);
    assert_eq!(blame(regression_of(1.25, |_| Step { wait: 0.26, ..HEALTHY })), (Cause::DataWait, None));
    assert_eq!(blame(regression_of(1.25, only(1, Step { forward: 0.375, ..HEALTHY }))), (Cause::Straggler, Some(1)));
    let throttled = Step { forward: 0.375, clock: 1.28e9, ..HEALTHY };
    assert_eq!(blame(regression_of(1.25, only(1, throttled))), (Cause::Throttling, Some(1)));
    assert_eq!(
        blame(regression_of(1.0, |_| Step { tokens: 6000.0, length: 1500.0, ..HEALTHY })),
        (Cause::Padding, None)
    );
    assert_eq!(blame(regression_of(1.25, |_| Step { length: 500.0, ..HEALTHY })), (Cause::WorkloadChange, None));
    assert_eq!(blame(regression_of(1.25, |_| Step { forward: 0.375, ..HEALTHY })), (Cause::Unknown, None));
}

#[test]
fn slow_clocks_are_a_loss_only_where_mfu_fell() {
    let mut job = Job::healthy();
    let throttling = |job: &Job| job.bench.window().figures.breakdown.clone().unwrap().throttling;
    job.train(1, 1.0, |_| Step { clock: 1.28e9, ..HEALTHY });
    assert_near(throttling(&job), 0.0);
    job.train(1, 1.25, only(2, Step { clock: 1.28e9, ..HEALTHY }));
    assert_near(throttling(&job), 0.2);
}

#[test]
fn a_changed_workload_is_reported_and_then_becomes_the_baseline() {
    let mut job = Job::healthy();
    let smaller = |_| Step { tokens: 4000.0, slots: 4000.0, ..HEALTHY };
    job.train(5, 0.625, smaller);
    assert_eq!(job.regression().unwrap().cause, Cause::WorkloadChange);
    job.train(10, 0.625, smaller);
    assert_eq!((job.regression(), job.bench.run().regressions.len()), (None, 1));
    assert_near(job.bench.run().mfu_baseline, 0.32);
}

#[test]
fn a_further_drop_with_another_cause_is_a_regression_of_its_own() {
    let mut job = Job::healthy();
    job.train(10, 1.1, |_| HEALTHY);
    job.train(10, 1.2, |_| HEALTHY);
    job.train(10, 2.0, only(2, Step { wait: 0.8, ..HEALTHY }));
    let told = job.bench.run().regressions.iter().map(|r| (r.step, r.cause, r.ended_step)).collect::<Vec<_>>();
    assert_eq!(told, [(21, Cause::Unknown, Some(41)), (41, Cause::DataWait, None)]);
}

#[test]
fn the_baseline_survives_a_restart() {
    let mut job = Job::healthy();
    job.restart();
    job.train(6, 1.25, |_| HEALTHY);
    assert_eq!(job.regression().map(|regression| regression.step), Some(22));
}

#[test]
fn pauses_and_implausible_windows_stay_out() {
    let mut job = Job::healthy();
    for _ in 0..20 {
        (job.t, job.eval) = (job.t + 30.0, job.eval + 30.0);
        job.train(1, 1.0, |_| HEALTHY);
    }
    job.train(200, 0.3, |_| HEALTHY);
    job.train(10, 1.0, |_| HEALTHY);
    assert!(job.bench.run().regressions.is_empty());
    assert_near(job.bench.run().mfu_baseline, 0.4);
}

#[test]
fn an_expected_mfu_is_the_baseline_from_the_start() {
    let mut bench = Bench::default();
    bench.configure(Settings { expect_mfu: Some(0.5), ..Settings::default() });
    let mut job = Job::new(bench);
    job.train(6, 1.25, only(0, Step { wait: 0.5, ..HEALTHY }));
    let regression = job.regression().unwrap();
    assert_eq!((regression.cause, regression.rank, regression.baseline), (Cause::DataWait, Some(0), 0.5));
}

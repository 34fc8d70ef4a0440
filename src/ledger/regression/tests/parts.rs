//! The causes of ranks that report the parts of their steps.

use rand::RngExt;
use serde_json::json;

use super::holds_for_seeds;
use crate::finding::Cause;
use crate::ledger::tests::job::{H200, HEALTHY, Job, Step};

fn summary_of(step: Step) -> String {
    let mut job = Job::of(1);
    job.noise = 0.0;
    job.keep(120, HEALTHY).keep(48, step).bench.run().regressions[0].summary.clone()
}

#[test]
fn the_slowdowns_of_the_h200_in_a_row_each_get_their_cause() {
    holds_for_seeds(
        "twelve slowdowns of 48 steps, 48 steps apart, are twelve regressions with their causes",
        90,
        |mut random| {
            let mut job = Job::new(1, random.random(), json!({}));
            job.keep(320, HEALTHY);
            for (_, step, ..) in H200 {
                job.keep(48, step).keep(48, HEALTHY);
            }
            let causes: Vec<_> = job.blames().into_iter().map(|(cause, _)| cause).collect();
            causes == H200.map(|(_, _, cause, _)| cause) || {
                println!("  {causes:?}");
                false
            }
        },
    );
}

#[test]
fn the_sentence_has_the_figures_and_says_whether_the_device_was_idle() {
    let (idle, busy) = (summary_of(H200[2].1), summary_of(H200[5].1));
    assert!(idle.contains("the forward pass takes 52 ms a step, up from 29 ms, with the device idle 2"), "{idle}");
    assert!(busy.contains("the backward pass takes 112 ms a step, up from 48 ms, with the device busy 9"), "{busy}");
}

#[test]
fn what_changed_at_no_cost_is_not_blamed_for_a_later_drop() {
    let bystander = Step { processes: 2, ..HEALTHY };
    let mut job = Job::of(1);
    job.keep(200, HEALTHY).keep(90, bystander).keep(48, Step { forward: 70.0, ..bystander });
    assert_eq!(job.blames(), [(Cause::Forward, None)]);

    // Larger activations make the allocator's cache grow once, and the host always waited for half of its time.
    let crowded = Step { cpu_wait: 41.5, ..HEALTHY };
    let slow = Step { forward: 112.0, cpu_wait: 83.0, ..HEALTHY };
    let mut job = Job::of(1);
    job.has_nvml = false;
    job.keep(120, crowded).keep(1, Step { allocator_calls: 300.0, ..slow }).keep(48, slow);
    assert_eq!(job.blames(), [(Cause::Forward, None)]);
}

#[test]
fn stalls_get_their_cause_too() {
    let collects = Step { between: 400.0, gc: 400.0, idle: 405.0, ..HEALTHY };
    let compiles = Step { forward: 2029.0, compiling: 2000.0, idle: 2006.0, ..HEALTHY };
    for (stall, cause) in [(collects, Cause::GarbageCollection), (compiles, Cause::Recompilation)] {
        let mut job = Job::of(1);
        job.keep(400, HEALTHY).train(600, |step, _| if step % 20 == 0 { stall } else { HEALTHY });
        assert_eq!(job.blames(), [(cause, Some(0))]);
    }
}

#[test]
fn a_drop_of_a_third_after_ten_seconds_of_short_steps_has_its_cause_within_five() {
    let short =
        Step { forward: 6.0, backward: 11.0, optimizer: 2.0, idle: 1.0, tokens: 2048.0, slots: 2048.0, ..HEALTHY };
    for log_every in [1, 10, 500] {
        holds_for_seeds(
            &format!("log_every {log_every}: 10 ms more between 20 ms steps are named within 5 s"),
            90,
            |mut random| {
                let mut job = Job::new(1, random.random(), json!({"log_every": log_every}));
                job.noise = 0.1;
                job.keep(500, short).keep(166, Step { between: 10.8, idle: 11.0, ..short });
                job.blames() == [(Cause::BetweenSteps, None)]
            },
        );
    }
}

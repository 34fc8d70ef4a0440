//! The parts of a step and the findings, from reports to the sentence.

use serde_json::{Value, json};

use super::job::{H200, HEALTHY, Job, Step};
use super::{Bench, assert_near};
use crate::finding::{Cause, Finding};
use crate::ledger::StepPart;

/// Without a model, and so without an MFU.
fn unpriced() -> Value {
    json!({"flops_per_token": null})
}

fn on_a_cpu() -> Job {
    let mut job = Job::new(1, 0, json!({"device": {}, "precision": "fp32"}));
    job.has_nvml = false;
    job
}

fn first(job: &Job) -> Finding {
    job.bench.run().findings.first().cloned().expect("there is no finding")
}

#[test]
fn each_slowdown_of_the_h200_is_the_first_finding_with_or_without_an_mfu() {
    for hello in [json!({}), unpriced()] {
        assert_eq!(Job::new(1, 0, hello.clone()).keep(48, HEALTHY).kinds(), []);
        for (name, step, _, kind) in H200 {
            let kinds = Job::new(1, 0, hello.clone()).keep(48, step).kinds();
            assert_eq!(kinds.first().copied(), kind, "{name}: {kinds:?}");
        }
    }
}

#[test]
fn a_finding_has_its_size_and_what_to_try() {
    let mut job = Job::of(1);
    job.noise = 0.0;
    let step = Step { data: 25.0, forward: 25.0, backward: 45.0, optimizer: 5.0, between: 0.0, gc: 0.0, ..HEALTHY };
    let finding = first(job.keep(30, Step { idle: 30.0, ..step }));
    assert_near(finding.share, 0.25);
    assert_eq!(finding.summary, "25% of the step goes into waiting for data.");
    assert!(finding.advice.contains("`num_workers`"));
    assert_eq!(first(Job::of(1).keep(9, Step { tokens: 2048.0, ..HEALTHY })).summary, "75% of each batch is padding.");
}

#[test]
fn parts_add_up_to_one_and_a_sender_without_all_of_them_gets_no_rest() {
    let parts = |totals: Value| {
        let mut bench = Bench::default();
        let connection = bench.start(json!({"flops_per_token": null, "warmup_steps": 1}));
        bench.report(connection, 1, 5.0, json!({"data_wait": 4.0}));
        bench.report(connection, 10, 15.0, totals);
        let run = serde_json::to_value(bench.run()).unwrap();
        assert_eq!(run["step_parts"], run["ranks"][0]["step_parts"]);
        run["step_parts"].clone()
    };
    assert_eq!(parts(json!({"data_wait": 6.5})), json!({"data": 0.25}));
    assert_eq!(
        parts(json!({"data_wait": 5.0, "forward": 2.0, "backward": 4.0, "between_steps": 1.0})),
        json!({"data": 0.125, "forward": 0.25, "backward": 0.5, "optimizer": 0.0, "generation": 0.0, "between_steps": 0.125})
    );
}

#[test]
fn what_any_run_does_at_its_start_is_no_finding() {
    let compiles = Step { forward: 3000.0, compiling: 2970.0, idle: 2977.0, ..HEALTHY };
    assert_eq!(Job::of(1).keep(3, compiles).keep(40, HEALTHY).kinds(), []);
    assert_eq!(Job::of(1).keep(8, compiles).keep(40, HEALTHY).kinds(), [Cause::Recompilation]);
    assert_eq!(Job::of(1).keep(2, Step { allocator_calls: 200.0, ..HEALTHY }).keep(30, HEALTHY).kinds(), []);
}

#[test]
fn what_costs_nothing_is_no_finding() {
    let hidden = Step { gc: 20.0, cpu_wait: 20.0, idle: 1.0, ..HEALTHY };
    let bystander = Step { processes: 2, idle: 1.0, ..HEALTHY };
    for step in [hidden, bystander] {
        assert_eq!(Job::of(1).keep(48, step).kinds(), []);
    }
    let one_gpu = json!({"flops_per_token": null, "device": {"uuid": "GPU-0"}});
    assert_eq!(Job::new(2, 0, one_gpu).keep(48, bystander).kinds(), []);
    assert_eq!(Job::new(2, 0, unpriced()).keep_on(0, 48, bystander).kinds(), []);
}

#[test]
fn on_a_cpu_the_specific_kind_takes_the_place_of_its_part() {
    assert_eq!(on_a_cpu().keep(30, Step { optimizer: 22.0, ..HEALTHY }).kinds(), []);
    assert_eq!(on_a_cpu().keep(30, Step { optimizer: 60.0, ..HEALTHY }).kinds(), [Cause::Optimizer]);
    assert_eq!(on_a_cpu().keep(30, Step { between: 60.0, gc: 58.0, ..HEALTHY }).kinds(), [Cause::GarbageCollection]);
    assert_eq!(on_a_cpu().keep(30, Step { generation: 200.0, ..HEALTHY }).kinds(), [Cause::Generation]);
}

#[test]
fn wide_products_are_a_finding_where_bf16_is_much_faster() {
    let (_, without_autocast, ..) = H200[11];
    for hello in [json!({"precision": "fp32"}), json!({"precision": "fp32", "flops_per_token": null})] {
        let finding = first(Job::new(1, 0, hello).keep(12, without_autocast));
        assert_eq!(finding.summary, "The matrix products run in fp32, and the device's bf16 peak is 15 times as high.");
    }
}

#[test]
fn the_slow_rank_is_named_wherever_its_peers_wait() {
    let slow = [
        (Step { data: 50.0, idle: 56.0, ..HEALTHY }, Cause::DataWait),
        (Step { forward: 60.0, ..HEALTHY }, Cause::Straggler),
        (Step { optimizer: 50.0, ..HEALTHY }, Cause::Optimizer),
        (Step { between: 50.0, ..HEALTHY }, Cause::BetweenSteps),
        (Step { between: 50.0, gc: 50.0, idle: 56.0, ..HEALTHY }, Cause::GarbageCollection),
        (Step { forward: 58.0, backward: 96.0, cpu_wait: 80.0, idle: 83.0, ..HEALTHY }, Cause::HostContention),
        (Step { checkpoint: 60.0, ..HEALTHY }, Cause::Straggler),
    ];
    for (ranks, collective) in
        [(2, StepPart::Backward), (2, StepPart::Forward), (4, StepPart::Backward), (4, StepPart::BetweenSteps)]
    {
        for (step, kind) in slow {
            // A rank that is late for a collective in the same part spends as long there as those that wait.
            if collective == StepPart::BetweenSteps && kind == Cause::BetweenSteps {
                continue;
            }
            let case = format!("{kind:?} on {ranks} ranks that wait in {collective:?}");
            let mut job = Job::of(ranks);
            job.collective = collective;
            assert_eq!(job.keep(120, HEALTHY).kinds(), [], "{case}");
            assert_eq!(job.keep_on(1, 48, step).blames(), [(kind, Some(1))], "{case}");
            assert_eq!(job.keep_on(1, 200, step).kinds(), [kind], "{case}");
            assert!(first(&job).summary.starts_with("On rank 1, "), "{case}");
        }
    }
}

#[test]
fn ranks_that_take_turns_with_the_longest_sequences_lose_time() {
    let scaled = |by: f64| Step { forward: 29.0 * by, backward: 48.0 * by, ..HEALTHY };
    let longer = |by: f64| Step { tokens: 8192.0 * by, slots: 8192.0 * by, ..scaled(by) };
    let turns =
        |long: Step, short: Step| move |step: u64, rank: usize| if step as usize % 2 == rank { long } else { short };

    let mut job = Job::of(2);
    job.keep(120, HEALTHY).train(300, turns(longer(1.5), longer(0.5)));
    assert_eq!((job.blames(), job.kinds()), (vec![(Cause::LengthImbalance, None)], vec![Cause::LengthImbalance]));
    // One of two ranks waits for 77 ms of each 121.5.
    assert!((first(&job).share - 77.0 / 2.0 / 121.5).abs() < 0.02, "{:?}", first(&job));

    let packed = turns(Step { length: 8192.0, ..scaled(1.4) }, HEALTHY);
    assert_eq!(Job::of(2).train(60, packed).kinds(), [Cause::LengthImbalance]);
    assert_eq!(Job::of(2).train(60, turns(Step { length: 8192.0, ..HEALTHY }, HEALTHY)).kinds(), []);
    assert!(first(Job::of(4).keep_on(2, 60, longer(1.5))).summary.starts_with("On rank 2, the sequences are longer"));
}

#[test]
fn a_live_run_is_described_by_its_recent_stretch_and_an_ended_one_by_all_of_it() {
    let mut job = Job::of(1);
    assert_eq!(job.keep(300, H200[0].1).keep(400, HEALTHY).kinds(), []);
    job.bench.bye(1);
    assert_eq!(job.kinds(), [Cause::DataWait]);
}

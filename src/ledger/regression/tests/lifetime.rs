//! A regression through restarts, rewinds and acceptance.

use rand::SeedableRng;
use rand::rngs::StdRng;

use super::trainer::{HEALTHY, Trainer, slower, waits};
use crate::finding::Cause;
use crate::ledger::regression::Detector;
use crate::ledger::tests::assert_near;

fn healthy() -> Trainer {
    let mut run = Trainer::new(StdRng::seed_from_u64(0), 1, 0.0);
    run.keep(200, HEALTHY);
    run
}

fn steps(run: &Trainer) -> Vec<(u64, Option<u64>)> {
    run.detector.regressions().map(|it| (it.step, it.ended_step)).collect()
}

#[test]
fn after_a_rewind_a_regression_ends_at_the_last_step_that_it_reached() {
    let mut run = healthy();
    run.keep(30, slower(1.3)).restart_from(100);
    assert_eq!(steps(run.keep(10, HEALTHY)), [(201, Some(230))]);

    let mut run = healthy();
    run.keep(30, slower(1.3)).restart_from(100);
    assert_eq!(steps(run.keep(10, waits(2.0))), [(201, Some(230)), (102, None)]);
}

#[test]
fn an_accepted_level_is_the_baseline_even_against_an_expected_one() {
    for expected in [None, Some(0.4)] {
        let mut run = healthy();
        run.rules.expect_mfu = expected;
        assert_eq!(run.detector.accept(), None);
        let accepted = run.keep(6, slower(2.0)).detector.accept().unwrap();
        assert_eq!((accepted.accepted, accepted.ended_step), (true, Some(206)));
        assert_near(accepted.baseline, 0.4);
        assert_near(run.detector.baseline(expected), 0.2);
        assert_eq!(steps(run.keep(50, slower(2.0)).keep(5, slower(3.0))), [(201, Some(206)), (257, None)]);
    }
}

#[test]
fn a_slide_is_one_regression_whose_figure_follows_it() {
    let mut run = healthy();
    run.train(1000, |step, _| slower(1.0 + step as f64 / 1000.0)).keep(300, slower(2.0));
    assert!(run.told(&[(Cause::Unknown, true)]));
    assert!(run.regressions()[0].mfu < 0.2 * 1.18);
}

#[test]
fn a_stored_detector_goes_on_where_it_was() {
    let mut run = Trainer::new(StdRng::seed_from_u64(0), 1, 0.01);
    let stalls = |step, _: &mut StdRng| waits(if step % 10 == 0 { 5.0 } else { 0.0 });
    let stored = serde_json::to_string(&run.keep(400, HEALTHY).train(400, stalls).detector).unwrap();
    assert!(stored.len() < 40_000, "{}", stored.len());
    run.detector = serde_json::from_str(&stored).unwrap();
    assert!(run.train(200, stalls).told(&[(Cause::DataWait, true)]));
    assert!(run.keep(200, HEALTHY).told(&[(Cause::DataWait, false)]));

    let sparse = r#"{"later": 1, "record": {"regressions": [{"cause": "of a later release"}]}}"#;
    run.detector = serde_json::from_str::<Detector>(sparse).unwrap();
    assert_eq!(run.regressions()[0].cause, Cause::Unknown);
}

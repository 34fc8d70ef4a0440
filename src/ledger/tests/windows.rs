use super::*;

fn two_ranks() -> (Bench, ConnectionId, ConnectionId) {
    let mut bench = Bench::default();
    let [first, second] = [0, 1].map(|rank| bench.start(json!({"rank": rank, "world_size": 2})));
    (bench, first, second)
}

#[test]
fn a_window_closes_at_or_past_each_multiple_and_at_bye() {
    let mut bench = Bench::default();
    let rank = bench.start(json!({}));
    [4, 9, 10, 19, 23, 47, 48].into_iter().for_each(|step| bench.steady(rank, step));
    bench.report(rank, 48, 60.0, json!({}));
    bench.bye(rank);
    assert_eq!(bench.window_steps(), [10, 23, 47, 48]);
    bench.windows().iter().for_each(|window| assert_near(window.figures.mfu, 0.4));
}

#[test]
fn a_window_without_steps_is_dropped() {
    let mut bench = Bench::default();
    let rank = bench.start(json!({"warmup_steps": 10}));
    [10, 20].into_iter().for_each(|step| bench.steady(rank, step));
    bench.report(rank, 20, 50.0, json!({"paused": {"eval": 30}}));
    bench.bye(rank);
    assert_eq!(bench.window_steps(), [20]);
}

#[test]
fn the_node_sums_work_over_capacity_rather_than_averaging_rates() {
    let (mut bench, first, second) = two_ranks();
    bench.report(first, 10, 10.0, json!({"tokens": 80_000}));
    assert!(bench.windows().is_empty());
    bench.report(second, 10, 30.0, json!({"tokens": 80_000}));
    assert_near(bench.run().mfu, 0.2);
    assert_near(bench.rank(0).mfu, 0.4);
}

#[test]
fn a_rank_whose_reports_are_read_late_still_joins_each_window() {
    let (mut bench, first, second) = two_ranks();
    (1..=50).for_each(|window| bench.steady(first, window * 10));
    (1..=50).for_each(|window| bench.steady(second, window * 10));
    assert_eq!(bench.windows().len(), 50);
    assert!(bench.windows().iter().all(|window| window.ranks.len() == 2 && window.steps == 10));
}

#[test]
fn after_five_seconds_the_window_closes_and_names_the_missing() {
    let (mut bench, first, second) = two_ranks();
    bench.steady(first, 10);
    bench.wait(4.9);
    assert!(bench.windows().is_empty());
    bench.wait(0.1);
    assert_eq!(bench.window().missing_ranks, [1]);

    bench.report(second, 10, 10.0, json!({"tokens": 40_000}));
    bench.wait(10.0);
    assert_eq!((bench.window_steps(), bench.rank(1).mfu, bench.rank(1).tokens), (vec![10], None, 40_000.0));
    [first, second].into_iter().for_each(|rank| bench.steady(rank, 20));
    assert_near(bench.run().mfu, 0.5);
}

#[test]
fn nobody_waits_for_a_rank_that_left() {
    let (mut bench, first, second) = two_ranks();
    bench.steady(first, 10);
    bench.disconnect(second);
    assert_eq!((bench.window_steps(), bench.window().missing_ranks.len()), (vec![10], 0));
}

#[test]
fn the_last_window_waits_for_every_bye() {
    let (mut bench, first, second) = two_ranks();
    [first, second].into_iter().for_each(|rank| bench.steady(rank, 7));
    bench.bye(first);
    assert!(bench.windows().is_empty());
    bench.bye(second);
    assert_eq!(bench.window().ranks.len(), 2);
}

#[test]
fn a_rewind_gives_its_windows_again() {
    let (mut bench, first, second) = two_ranks();
    for step in [10, 20, 30] {
        [first, second].into_iter().for_each(|rank| bench.steady(rank, step));
    }
    // The old connections linger, and are taken over one after the other.
    let again = [0, 1].map(|rank| bench.start(json!({"rank": rank, "world_size": 2, "first_step": 10})));
    assert_eq!(bench.reasons(), ["warmup"]);
    for step in [20, 30, 40] {
        again.into_iter().for_each(|rank| bench.steady(rank, step));
    }
    assert_eq!(bench.window_steps(), [10, 20, 30, 20, 30, 40]);
    assert_eq!((bench.rank(1).steps, bench.rank(1).redone_steps), (60, 20));
}

#[test]
fn a_rank_far_ahead_holds_a_bounded_number_of_windows() {
    let (mut bench, first, _) = two_ranks();
    (1..=10_000).for_each(|window| bench.steady(first, window * 10));
    assert_eq!(bench.windows().len(), 10_000 - 8192);
}

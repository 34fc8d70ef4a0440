use super::*;

fn dismissed(bench: &Bench) -> Vec<ConnectionId> {
    let connection =
        |event: &Event| if let Event::Dismissed { connection, .. } = event { Some(*connection) } else { None };
    bench.events.iter().filter_map(connection).collect()
}

#[test]
fn totals_continue_over_a_reconnect() {
    let mut bench = Bench::default();
    let rank = bench.start(json!({"attempt": "a"}));
    bench.steady(rank, 5);
    bench.disconnect(rank);
    assert_eq!(bench.rank(0).state, RankState::Lost);
    bench.wait(600.0);
    let rank = bench.try_hello(json!({"attempt": "a"})).unwrap();
    assert_eq!(bench.rank(0).state, RankState::Training);
    bench.steady(rank, 10);
    assert_eq!((bench.rank(0).tokens, bench.rank(0).seconds.restart), (80_000.0, 0.0));
    assert_near(bench.run().mfu, 0.4);
}

#[test]
fn the_time_between_attempts_is_a_restart() {
    let mut bench = Bench::default();
    let rank = bench.start(json!({"attempt": "a"}));
    bench.steady(rank, 10);
    bench.wait(20.0);
    bench.disconnect(rank);
    bench.wait(100.0);
    assert!(bench.ledger.runs(bench.now).is_empty());
    let rank = bench.try_hello(json!({"attempt": "b", "first_step": 10})).unwrap();
    bench.wait(3.0);
    bench.report(rank, 10, 0.0, json!({}));
    assert_eq!((bench.rank(0).tokens, bench.rank(0).seconds.restart), (80_000.0, 123.0));
}

#[test]
fn a_newer_connection_takes_over() {
    let mut bench = Bench::default();
    let older = bench.start(json!({}));
    bench.start(json!({}));
    assert_eq!(dismissed(&bench), [older]);
    assert_eq!(bench.try_report(older, 1, 1.0, json!({})).unwrap_err().reason, Fault::OutOfOrder);
    bench.disconnect(older);
    assert_eq!(bench.rank(0).state, RankState::Training);
}

#[test]
fn ranks_beyond_a_smaller_world_are_retired_and_keep_their_counters() {
    let mut bench = Bench::default();
    let ranks = [0, 1, 2].map(|rank| bench.start(json!({"rank": rank, "world_size": 3})));
    ranks.into_iter().for_each(|rank| bench.steady(rank, 10));
    ranks[..2].iter().for_each(|&rank| bench.disconnect(rank));
    let only = bench.start(json!({"first_step": 10}));
    bench.report(only, 20, 10.0, json!({"tokens": 80_000}));
    assert_eq!(dismissed(&bench), [ranks[2]]);
    assert_eq!(
        [1, 2].map(|rank| (bench.rank(rank).state, bench.rank(rank).tokens)),
        [(RankState::Retired, 80_000.0); 2]
    );
    assert_eq!((bench.window_steps(), bench.run().info.world_size), (vec![10, 20], 1));
    bench.bye(only);
    assert!(matches!(bench.events.last(), Some(Event::Ended { finished: true, .. })));
}

#[test]
fn silence_is_a_stall_after_the_allowance_and_five_usual_gaps() {
    for (gap, allowed) in [(1.0, 60.0), (100.0, 500.0)] {
        let mut bench = Bench::default();
        let rank = bench.start(json!({}));
        for step in 1..=10 {
            bench.wait(gap);
            bench.steady(rank, step);
        }
        bench.wait(allowed - 1.0);
        assert_near(bench.run().mfu, 0.4);
        bench.wait(2.0);
        assert_eq!((bench.rank(0).state, bench.rank(0).mfu), (RankState::Stalled, None));
        assert_eq!((bench.run().mfu, bench.reasons()), (None, vec!["stalled"]));
        bench.steady(rank, 11);
        assert_near(bench.run().mfu, 0.4);
    }
}

#[test]
fn warm_up_and_pauses_are_allowed_far_longer_but_not_forever() {
    for (hello, totals, state) in [
        (json!({"warmup_steps": 2}), json!({}), RankState::Training),
        (json!({}), json!({"pause": "eval"}), RankState::Paused),
    ] {
        let mut bench = Bench::default();
        let rank = bench.start(hello);
        bench.report(rank, 1, 1.0, totals);
        bench.wait(1700.0);
        assert_eq!(bench.rank(0).state, state);
        bench.wait(200.0);
        assert_eq!(bench.rank(0).state, RankState::Stalled);
    }
}

#[test]
fn the_last_256_runs_are_remembered() {
    let mut bench = Bench::default();
    for run in 0..300 {
        let rank = bench.start(json!({"run": format!("run{run}")}));
        bench.bye(rank);
        bench.wait(1.0);
    }
    assert_eq!(["run43", "run44"].map(|name| bench.ledger.run(bench.now, name).is_some()), [false, true]);
}

#[test]
fn live_runs_and_their_ranks_are_limited() {
    let mut bench = Bench::default();
    (0..1024).for_each(|rank| _ = bench.start(json!({"rank": rank, "world_size": 2000})));
    assert!(bench.try_hello(json!({"rank": 1024, "world_size": 2000})).unwrap_err().message.contains("1024 ranks"));
    let others: Vec<_> = (1..64).map(|run| bench.start(json!({"run": format!("run{run}")}))).collect();
    assert!(bench.try_hello(json!({"run": "late"})).unwrap_err().message.contains("64 live runs"));
    bench.bye(others[0]);
    bench.try_hello(json!({"run": "late"})).unwrap();
}

#[test]
fn a_straggler_of_the_old_attempt_does_not_shut_out_the_windows_of_the_new() {
    let mut bench = Bench::default();
    let hello = |rank: u32, attempt: &str| json!({"rank": rank, "world_size": 2, "attempt": attempt});
    let old = [0, 1].map(|rank| bench.start(hello(rank, "a")));
    old.into_iter().for_each(|rank| bench.steady(rank, 100));
    bench.steady(old[1], 105);
    let first = bench.start(hello(0, "b"));
    bench.bye(old[1]);
    bench.wait(6.0);
    let second = bench.start(hello(1, "b"));
    [first, second].into_iter().for_each(|rank| bench.report(rank, 10, 20.0, json!({"tokens": 80_000})));
    assert_eq!(bench.window().step, 10);
    assert_near(bench.run().mfu, 0.2);
}

#[test]
fn a_rank_that_is_late_after_a_restart_keeps_its_time_of_restart() {
    let mut bench = Bench::default();
    let hello = |rank: u32| json!({"rank": rank, "world_size": 2});
    [0, 1].map(|rank| bench.start(hello(rank))).into_iter().for_each(|rank| bench.disconnect(rank));
    let early = bench.start(hello(0));
    bench.wait(30.0);
    bench.steady(early, 10);
    assert_eq!((bench.window().step, bench.rank(1).state), (10, RankState::Lost));
    bench.start(hello(1));
    assert_near(bench.rank(1).seconds.restart, 30.0);
}

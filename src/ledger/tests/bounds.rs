//! What keeps the ledger's memory bounded where limits meet.

use serde_json::json;

use super::{Bench, ConnectionId};

/// Returns the connection of rank 0. The other 1,023 ranks have gone.
fn largest_run(bench: &mut Bench, run: &str) -> ConnectionId {
    let ranks: Vec<_> =
        (0..1024).map(|rank| bench.start(json!({"run": run, "rank": rank, "world_size": 1024}))).collect();
    ranks[1..].iter().for_each(|&rank| bench.bye(rank));
    ranks[0]
}

#[test]
fn live_runs_share_a_limit_on_ranks() {
    let mut bench = Bench::default();
    let first = largest_run(&mut bench, "a");
    largest_run(&mut bench, "b");
    assert!(bench.try_hello(json!({})).unwrap_err().message.contains("2048 ranks"));
    bench.try_hello(json!({"run": "b", "rank": 5, "world_size": 1024})).unwrap();
    bench.bye(first);
    bench.try_hello(json!({})).unwrap();
}

#[test]
fn fewer_runs_are_remembered_where_they_are_large() {
    let mut bench = Bench::default();
    for run in ["a", "b", "c", "d", "e"] {
        let last = largest_run(&mut bench, run);
        bench.bye(last);
        bench.wait(1.0);
    }
    let kept: Vec<_> = bench.ledger.runs(bench.now).iter().map(|view| view.run.to_string()).collect();
    assert_eq!(kept, ["b", "c", "d", "e"]);
}

#[test]
fn large_lora_settings_do_not_wait_for_the_daemons_model() {
    let mut bench = Bench::default();
    bench.start(json!({"flops_per_token": null, "lora": {"r": 8, "note": "x".repeat(20_000)}}));
    assert!(bench.run().mfu_unavailable[0].detail.contains("16 KiB"));
}

#[test]
fn a_line_of_very_many_objects_is_refused_before_it_is_parsed() {
    let refusal = Bench::default().try_hello(json!({"more": vec![json!({"a": 0}); 1 << 16]})).unwrap_err();
    assert!(refusal.message.contains("65536 objects"));
}

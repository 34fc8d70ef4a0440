use super::*;

/// Two layers of width 8 with two heads, an MLP of 16 and a vocabulary of 10.
fn tiny_llama() -> Value {
    json!({"model_type": "llama", "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 10})
}

/// Its forward pass over one document, worked out by hand.
fn forward(length: f64) -> f64 {
    let weights = 2.0 * (4.0 * 64.0 + 3.0 * 128.0) + 80.0;
    2.0 * weights * length + attention(length)
}

fn attention(length: f64) -> f64 {
    2.0 * 4.0 * 8.0 * length * (length + 1.0) / 2.0
}

fn counted(changes: Value) -> Value {
    merged(json!({"flops_per_token": null, "model": tiny_llama(), "seq_len": 100}), changes)
}

/// The run after one window of ten seconds.
fn after(hello: Value, totals: Value) -> Bench {
    let mut bench = Bench::default();
    let rank = bench.start(hello);
    bench.report(rank, 10, 10.0, totals);
    bench
}

#[test]
fn the_first_report_is_only_a_baseline() {
    let mut bench = Bench::default();
    let rank = bench.try_hello(json!({})).unwrap();
    bench.steady(rank, 1000);
    assert_near(bench.rank(0).tokens, 0.0);
    bench.steady(rank, 1010);
    assert_near(bench.rank(0).tokens, 80_000.0);
    assert_near(bench.run().mfu, 0.4);
}

#[test]
fn warm_up_counts_tokens_and_time_but_no_flops() {
    let mut bench = Bench::default();
    let rank = bench.start(json!({"first_step": 100, "warmup_steps": 2}));
    bench.report(rank, 101, 20.0, json!({"tokens": 8000}));
    bench.report(rank, 103, 30.0, json!({"tokens": 24_000, "paused": {"compile": 4}}));
    assert_eq!(bench.reasons(), ["warmup"]);
    bench.report(rank, 110, 37.0, json!({"tokens": 80_000}));
    let rank = bench.rank(0);
    assert_eq!((rank.tokens, rank.steps, rank.seconds.warmup, rank.seconds.train), (80_000.0, 10, 26.0, 7.0));
    assert_near(rank.model_flops, 56_000.0 * 50e9);
    assert_near(rank.peak_flops, 7e15);
    assert_near(bench.window().figures.goodput, 1.0);
}

#[test]
fn the_capacity_of_a_span_without_steps_joins_the_next_that_has_one() {
    let mut bench = Bench::default();
    let rank = bench.start(json!({}));
    bench.steady(rank, 5);
    bench.report(rank, 5, 7.5, json!({}));
    assert_eq!((bench.rank(0).peak_flops, bench.rank(0).seconds.train), (5e15, 7.5));
    bench.report(rank, 10, 12.5, json!({"tokens": 80_000}));
    assert_near(bench.rank(0).peak_flops, 12.5e15);
    assert_near(bench.run().mfu, 0.32);
}

#[test]
fn packed_documents_are_charged_their_own_squares() {
    let bench = after(counted(json!({})), json!({"tokens": 100, "slots": 100, "length_squares": 30 * 30 + 70 * 70}));
    assert_near(bench.rank(0).model_flops, 3.0 * (forward(30.0) + forward(70.0)));
    assert!(bench.run().assumptions.is_empty());
}

#[test]
fn defaults_stand_in_where_a_total_stops_or_appears_late() {
    let mut bench = after(counted(json!({})), json!({"tokens": 100}));
    let assumed = |bench: &Bench| Vec::from_iter(bench.run().assumptions.into_iter().map(<&str>::from));
    assert_eq!(assumed(&bench), ["fixed_length", "no_padding"]);
    bench.report(1, 20, 20.0, json!({"tokens": 200, "slots": 900, "length_squares": 2000}));
    assert_eq!(assumed(&bench), ["fixed_length", "no_padding"]);
    bench.report(1, 30, 30.0, json!({"tokens": 210, "slots": 920, "length_squares": 2100}));
    assert!(assumed(&bench).is_empty());
    bench.report(1, 40, 40.0, json!({"tokens": 310, "slots": 920}));
    assert_eq!(assumed(&bench), ["fixed_length", "no_padding"]);
    assert_near(bench.rank(0).model_flops, 3.0 * (3.0 * forward(100.0) + forward(10.0)));
}

#[test]
fn recomputation_and_padding_change_hfu_alone() {
    let capacity = 10.0 * 1e15;
    let head = 2.0 * 80.0 * 100.0;
    for (recompute, again) in [("none", 0.0), ("attention", attention(100.0)), ("full", forward(100.0) - head)] {
        let bench = after(counted(json!({"recompute": recompute})), json!({"tokens": 100, "slots": 150}));
        let figures = &bench.window().figures;
        assert_near(figures.mfu.unwrap() * capacity, 3.0 * forward(100.0));
        assert_near(figures.hfu.unwrap() * capacity, (3.0 * forward(100.0) + again) * 1.5);
    }
}

#[test]
fn a_declared_cost_tells_neither_full_attention_nor_recomputation() {
    let figures = &after(json!({"recompute": "full"}), json!({"tokens": 80_000})).window().figures;
    assert_eq!((figures.mfu_full_attention, figures.hfu), (None, None));
}

#[test]
fn parts_are_fed_the_main_batch_unless_they_have_totals() {
    let reference = json!({"model": tiny_llama(), "mode": "forward"});
    let encoder = json!({"model": tiny_llama(), "mode": "forward", "seq_len": 7});
    let hello = counted(json!({"parts": {"reference": reference, "encoder": encoder}}));
    let mut bench = after(hello, json!({"tokens": 100, "parts": {"encoder": {"tokens": 14}}}));
    assert_near(bench.rank(0).model_flops, 4.0 * forward(100.0) + 2.0 * forward(7.0));
    assert_near(bench.rank(0).tokens, 100.0);
    bench.report(1, 20, 20.0, json!({"tokens": 200}));
    assert_near(bench.rank(0).model_flops, 8.0 * forward(100.0) + 2.0 * forward(7.0));
    assert!(bench.try_report(1, 30, 30.0, json!({"parts": {"other": {}}})).unwrap_err().message.contains("`other`"));
}

#[test]
fn reported_flops_are_never_divided_and_need_no_tokens() {
    let bench = after(json!({"flops_per_token": null, "parallel": {"tp": 4}}), json!({"flops": 4e15}));
    assert_near(bench.run().mfu, 0.4);
    assert_eq!(
        (bench.run().info.flops_source, bench.window().figures.tokens_per_second_per_device),
        ("reported", None)
    );
}

#[test]
fn every_missing_input_has_its_reason_and_throughput_stays() {
    let cases = [
        (json!({"flops_per_token": null}), "no_model"),
        (json!({"flops_per_token": null, "model": "/etc/config.json"}), "unknown_model"),
        (json!({"flops_per_token": null, "model": {"model_type": "new"}}), "unknown_model"),
        (json!({"parts": {"reference": {"model": "new"}}}), "unknown_model"),
        (counted(json!({"seq_len": null})), "no_seq_len"),
        (json!({"device": null}), "unknown_device"),
        (json!({"device": {"name": "NVIDIA A100-SXM4-80GB"}, "precision": "fp8"}), "unknown_precision"),
        (json!({"device": {"name": "NVIDIA A100-SXM4-80GB"}, "precision": "int3"}), "unknown_precision"),
    ];
    for (hello, reason) in cases {
        let bench = after(hello, json!({"tokens": 80_000}));
        assert_eq!((bench.run().mfu, bench.reasons()), (None, vec![reason]));
        assert_eq!((bench.rank(0).model_flops, bench.rank(0).peak_flops), (0.0, 0.0));
        assert_near(bench.window().figures.tokens_per_second_per_device, 8000.0);
    }
    assert_eq!(after(json!({}), json!({})).reasons(), ["no_tokens"]);
}

#[test]
fn a_model_that_the_daemon_learns_later_applies_from_then_on() {
    let mut bench = after(json!({"flops_per_token": null, "seq_len": 100}), json!({"tokens": 100}));
    bench.configure(Settings { model: Some(tiny_llama()), ..Settings::default() });
    bench.report(1, 20, 20.0, json!({"tokens": 200}));
    assert_near(bench.rank(0).model_flops, 3.0 * forward(100.0));
    assert_near(bench.rank(0).peak_flops, 1e16);
}

#[test]
fn a_refused_report_changes_nothing() {
    let good = json!({"tokens": 80_000, "slots": 80_000, "data_wait": 1, "paused": {"eval": 1}});
    let names: serde_json::Map<_, _> = (0..16).map(|i| (format!("pause{i}"), json!(0))).collect();
    let cases = [
        (9, 20.0, json!({}), "`step`"),
        (20, 9.0, json!({}), "`t`"),
        (20, 20.0, json!({"tokens": 79_999}), "`tokens`"),
        (20, 20.0, json!({"tokens": 90_000, "slots": 1}), "`slots`"),
        (20, 20.0, json!({"data_wait": 0.5}), "`data_wait`"),
        (20, 20.0, json!({"paused": {"eval": 0.5}}), "`paused.eval`"),
        (20, 20.0, json!({"paused": {"eval": 7, "save": 5}}), "`paused`"),
        (20, 20.0, json!({"paused": names}), "16 pause names"),
    ];
    let mut bench = after(json!({}), good);
    let before = serde_json::to_value(bench.run()).unwrap();
    for (step, t, totals, named) in cases {
        let message = bench.try_report(1, step, t, totals).unwrap_err().message;
        assert!(message.contains(named), "{message}");
        assert_eq!(serde_json::to_value(bench.run()).unwrap(), before);
    }
    bench.steady(1, 20);
    assert_near(bench.run().mfu, 0.4);
}

#[test]
fn the_breakdown_shares_out_the_peak_over_wall_clock_time() {
    let mut bench = Bench::default();
    let rank = bench.start(json!({"warmup_steps": 1}));
    bench.report(rank, 1, 5.0, json!({"tokens": 1, "slots": 1}));
    bench.report(rank, 10, 25.0, json!({"tokens": 80_001, "slots": 100_001, "data_wait": 2, "paused": {"eval": 10}}));
    let window = bench.window().figures.breakdown.clone().unwrap();
    let shares = [window.model, window.padding, window.data_wait, window.pauses["eval"], window.remainder];
    shares.into_iter().zip([0.2, 0.05, 0.1, 0.5, 0.15]).for_each(|(share, expected)| assert_near(share, expected));

    bench.disconnect(rank);
    bench.wait(15.0);
    bench.start(json!({"first_step": 10}));
    let run = bench.run().total.figures;
    let whole = run.breakdown.unwrap();
    let shares = [whole.model, whole.warmup, whole.restart, whole.pauses["eval"], run.goodput.unwrap()];
    shares.into_iter().zip([0.1, 0.125, 0.375, 0.25, 0.25]).for_each(|(share, expected)| assert_near(share, expected));
}

#[test]
fn a_wait_that_the_device_worked_through_takes_only_what_is_left() {
    let breakdown =
        after(json!({}), json!({"tokens": 80_000, "data_wait": 9})).window().figures.breakdown.clone().unwrap();
    assert_near(breakdown.data_wait, 0.6);
    assert_near(breakdown.remainder, 0.0);
}

//! Real recordings: `tests/data/operators/README.md` says what each ran. Totals are those of a config or of PyTorch's
//! `FlopCounterMode`, unless they are worked out here.

use flate2::read::GzDecoder;

use super::*;

macro_rules! recorded {
    ($name:literal) => {
        count_operators(GzDecoder::new(&include_bytes!(concat!("../../tests/data/operators/", $name, ".json.gz"))[..]))
            .unwrap()
    };
}

fn total(operators: &Operators, figure: fn(&Term) -> f64) -> u64 {
    operators.calls.values().flatten().map(figure).sum::<f64>() as u64
}

#[test]
fn recorded_steps_cost_what_was_counted_by_other_means() {
    for (operators, flops, recomputed) in [
        (recorded!("h200_llama_checkpointed"), 863_288_557_568, 171_798_691_840),
        (recorded!("h200_llama_compiled"), 863_288_557_568, 0),
        (recorded!("h200_mixtral"), 1_056_964_739_072, 0),
        (recorded!("compiled_checkpoint"), 380_160, 103_680),
        (recorded!("conv"), 197_280, 0),
        (recorded!("lstm"), 3_631_104, 0),
        (recorded!("mha"), 148_224, 0),
        (recorded!("muon"), 85_440, 0),
        (recorded!("penalty"), 110_592, 0),
        (recorded!("reshaped"), 66_960, 0),
        // 30 rows, a weight of 5 x 16 x 16, and inputs without a gradient.
        (recorded!("bilinear"), 2 * 2 * 30 * 1280, 0),
        (recorded!("encoder_fast_path"), 2 * 30 * 16 * (64 + 80) + 4 * 30 * 10 * 16, 0),
        // 30 rows and a frozen weight of 64 x 64, so only the input has a gradient.
        (recorded!("square_4bit"), 2 * 2 * 30 * 64 * 64, 0),
        // Only attention runs again: the policy keeps the results of the linear layers.
        (recorded!("selective"), 380_160, 4 * 30 * 10 * 16),
    ] {
        assert_eq!(
            (total(&operators, |term| term.flops), total(&operators, |term| term.recomputed)),
            (flops, recomputed)
        );
        assert!(operators.unknown.is_empty());
    }
}

fn of_calls(operators: &Operators) -> Vec<(u32, usize, f64)> {
    operators
        .calls
        .iter()
        .map(|(&call, terms)| (call, terms.len(), terms.iter().map(|term| term.flops).sum()))
        .collect()
}

/// Forward FLOPs of a block's three linear layers, and of its attention over the whole square.
fn block(batch: u32, length: u32) -> (f64, f64) {
    (f64::from(2 * batch * length * 16 * (48 + 80)), f64::from(4 * batch * length * length * 16))
}

#[test]
fn an_lstm_on_a_gpu_has_no_gradient_for_its_input_or_first_state() {
    let (rows, gates) = (32 * 64, 4 * 1024);
    let forward = 2 * rows * gates * (512 + 3 * 1024);
    let unneeded = 2 * rows * gates * 512 + 2 * (2 * 32) * gates * 1024;
    let operators = recorded!("h200_lstm");
    let [term] = &operators.calls[&0][..] else { panic!("{operators:?}") };
    assert_eq!((term.shape, term.precision), (Shape::Recurrent { rows }, Some("fp16")));
    assert_eq!((term.flops as u64, term.backward as u64), (3 * forward - unneeded, 2 * forward - unneeded));
}

#[test]
fn attention_on_the_math_path_is_one_causal_term() {
    let operators = recorded!("math");
    let (term, forward) = (&operators.calls[&1][1], block(2, 7).1);
    assert_eq!(term.shape, Shape::Attention { batch: 2, queries: 7, keys: 7 });
    assert_eq!((term.flops, term.backward, term.visible), (3.0 * forward, 2.0 * forward, 3.0 * forward * 28.0 / 49.0));
}

#[test]
fn checkpointed_work_returns_to_the_terms_of_its_own_call() {
    let two_blocks = |(linear, attention)| 2.0 * 3.0 * (linear + attention);
    let expected = [(0, 8, two_blocks(block(3, 10))), (1, 8, two_blocks(block(2, 7)))];
    // The newer kind of checkpoint stops before a block's last product.
    for (operators, recomputed) in [(recorded!("reentrant_math"), 411_392), (recorded!("nonreentrant"), 298_752)] {
        assert_eq!(of_calls(&operators), expected);
        assert_eq!(total(&operators, |term| term.recomputed), recomputed);
        assert!(operators.calls.values().flatten().all(|term| 3.0 * term.backward == 2.0 * term.flops));
    }
}

#[test]
fn a_second_pass_in_a_hook_is_recomputation_of_the_first() {
    let (operators, (linear, attention)) = (recorded!("gradcache"), block(3, 10));
    let to_input = 2.0 * 30.0 * 16.0 * 48.0;
    assert_eq!(of_calls(&operators)[0], (0, 4, 3.0 * (linear + attention) - to_input));
    assert_eq!(operators.calls[&0].iter().map(|term| term.recomputed).sum::<f64>(), linear + attention);
    assert_eq!(total(&operators, |term| term.flops), 550_080);
}

#[test]
fn a_custom_function_may_recompute_with_gradients_off() {
    let (operators, forward) = (recorded!("chunked_head"), 2 * 30 * 16 * 48);
    assert_eq!(
        (total(&operators, |term| term.flops), total(&operators, |term| term.recomputed)),
        (3 * forward, forward)
    );
}

#[test]
fn a_backward_pass_without_its_forward_one_is_left_out() {
    let operators = recorded!("paused");
    assert_eq!(of_calls(&operators), [(3, 1, f64::from(2 * 30 * 16 * 2 * 24))]);
    assert_eq!(operators.unseen_share(&[vec![24, 16], vec![40, 16]]), 0.0);
}

#[test]
fn a_dtensor_costs_its_local_part() {
    let operators = recorded!("dtensor");
    let terms = &operators.calls[&0];
    assert_eq!(terms.iter().map(|term| term.shards).collect::<Vec<_>>(), [None, None, Some(2.0), Some(2.0)]);
    assert_eq!(terms[2].shape, Shape::Product { batch: 1, rows: 30, inner: 16, columns: 20 });
    assert_eq!(terms[2].flops, f64::from(3 * 2 * 30 * 16 * 20));
}

#[test]
fn flash_attention_has_windows_and_packed_sequences() {
    let (operators, pair) = (recorded!("flash"), f64::from(3 * 4 * 2 * 8));
    let [windowed, packed] = [0, 1].map(|call| &operators.calls[&call][0]);
    assert_eq!(
        (windowed.shape, windowed.precision),
        (Shape::Attention { batch: 3, queries: 4, keys: 6 }, Some("bf16"))
    );
    assert_eq!((windowed.flops, windowed.visible), (3.0 * 24.0 * pair, 3.0 * 12.0 * pair));
    assert_eq!(packed.shape, Shape::PackedAttention { tokens: 12, longest: 8, sequences: 2 });
    assert_eq!((packed.flops, packed.visible), (2.0 * 36.0 * pair, 2.0 * 21.0 * pair));
    assert_eq!(Vec::from_iter(operators.unknown), ["other::selective_scan"]);
}

#[test]
fn weights_that_enter_no_product_are_noticed() {
    for operators in [recorded!("blind"), recorded!("blind_twice")] {
        assert_eq!(operators.unseen_share(&vec![vec![16, 16]; 4]), 0.25);
    }
    let replayed = recorded!("h200_llama_graphs");
    assert_eq!((total(&replayed, |term| term.flops), replayed.unseen_share(&[vec![2816, 1024]])), (0, 1.0));
}

#[test]
fn weights_that_change_shape_before_use_raise_no_alarm() {
    for operators in [
        recorded!("reshaped"),
        recorded!("positions"),
        recorded!("mha"),
        recorded!("dtensor"),
        recorded!("gradcache"),
        recorded!("conv"),
        recorded!("h200_lstm"),
        recorded!("compiled_checkpoint"),
    ] {
        assert!(!operators.gradients.is_empty());
        assert_eq!(operators.unseen_share(&operators.gradients), 0.0, "{:?}", operators.gradients);
    }
}

fn node(name: &str, inputs: &str) -> String {
    format!(r#"{{"id":3,"name":"{name}","inputs":{inputs},"outputs":{inputs},"attrs":[{{"name":"tid","value":1}}]}}"#)
}

#[test]
fn damage_is_refused_by_name() {
    let (empty, whole) = (r#"{"values":[],"shapes":[],"types":[]}"#, |node| format!(r#"{{"nodes":[{node}]}}"#));
    for (json, message) in [
        (String::new(), "is cut short"),
        (format!(r#"{{"nodes":[{},"#, node("aten::mm", empty)), "is cut short"),
        (r#"{"traceEvents":[]}"#.into(), "is damaged: missing field `nodes`"),
        (whole(r#"{"id":3}"#.into()), "is damaged: missing field `name`"),
        (whole(node("aten::mm", "7")), "node 3 has no lists of values"),
        (whole(node("mfud::call#x", empty)), "has no call's number"),
        (whole(node("aten::mm", empty).replace("tid", "other")), "node 3 has no `tid`"),
        (whole(node(&"x".repeat(5 << 20), empty)), "more than 4194304 bytes in one node"),
    ] {
        let error = count_operators(json.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_product_of_impossible_size_is_unknown() {
    let huge = r#"{"values":[],"shapes":[[18446744073709551615,2],[2,2]],"types":[]}"#;
    let operators = count_operators(format!(r#"{{"nodes":[{}]}}"#, node("aten::mm", huge)).as_bytes()).unwrap();
    assert_eq!((operators.calls.len(), Vec::from_iter(operators.unknown)), (0, vec!["aten::mm".into()]));
}

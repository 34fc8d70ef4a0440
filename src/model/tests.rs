use serde_json::json;

use super::cost::Flops;
use super::*;

fn cost(model: Value) -> Cost {
    Model::from_value(&model).unwrap().cost(Mode::Train, None, Recompute::None)
}

fn documents(lengths: &[f64]) -> Load {
    let length_squares = lengths.iter().map(|length| length * length).sum();
    Load { tokens: lengths.iter().sum(), length_squares, ..Load::default() }
}

fn attention_only(mask: &str, span: u64) -> Cost {
    let mut block = json!({"type": "attention", "heads": 1, "mask": mask, "span": span});
    if matches!(mask, "causal" | "full") {
        block.as_object_mut().unwrap().remove("span");
    }
    cost(json!({"hidden_size": 1, "blocks": [block]}))
}

#[test]
fn a_pack_is_charged_document_by_document() {
    let cost = cost(json!("llama-3.1-8b"));
    let linear = cost.flops(&Load { tokens: 8192.0, ..Load::default() }).full_attention;
    let attention = |lengths| cost.flops(&documents(lengths)).full_attention - linear;
    assert_eq!(attention(&[2048.0; 4]), 12.0 * 32.0 * 4096.0 * 16_777_216.0);
    assert_eq!(attention(&[8192.0]), 4.0 * attention(&[2048.0; 4]));
}

#[test]
fn causal_costs_add_up_over_spans() {
    let cost = cost(json!("qwen3-4b"));
    let model = |lengths| cost.flops(&documents(lengths)).model;
    assert_eq!(model(&[100.0, 3000.0, 17.0]), model(&[100.0]) + model(&[3000.0, 17.0]));
}

#[test]
fn no_tokens_cost_nothing() {
    for name in presets::names() {
        assert_eq!(cost(json!(name)).flops(&Load::default()), Flops::default(), "{name}");
    }
}

#[test]
fn masks_leave_the_pairs_that_a_loop_finds() {
    type Visible = fn(u64, u64, u64) -> bool;
    let masks: [(&str, Visible); 5] = [
        ("full", |_, _, _| true),
        ("causal", |query, key, _| key <= query),
        ("window", |query, key, span| key <= query && query - key < span),
        ("chunks", |query, key, span| key <= query && query / span == key / span),
        ("band", |query, key, span| query.abs_diff(key) <= span),
    ];
    for ((mask, visible), span) in masks.into_iter().flat_map(|mask| [1, 4, 9].map(|span| (mask, span))) {
        let cost = attention_only(mask, span);
        for length in 1..20 {
            let pairs = (0..length * length).filter(|pair| visible(pair / length, pair % length, span)).count() as u64;
            let flops = cost.flops(&documents(&[length as f64]));
            assert_eq!(flops.model, (24 * length + 12 * pairs) as f64, "{mask} {span} {length}");
        }
    }
}

#[test]
fn coefficients_agree_with_the_exact_count() {
    for name in presets::names() {
        let batch = Batch { sequences: 1, seq_len: 4096, decoder_seq_len: 0 };
        let exact = Model::from_value(&json!(name)).unwrap().count(batch, None).unwrap().total.train;
        let flops = cost(json!(name)).flops(&batch.one_sequence());
        assert_eq!([flops.model, flops.full_attention], [exact.masked() as f64, exact.full() as f64], "{name}");
    }
}

#[test]
fn the_largest_dimensions_overflow_nothing() {
    let keys = |model: &Model| model.layout.keys.clone();
    for name in presets::names() {
        let mut config = presets::config(&name).unwrap();
        for key in keys(&Model::from_value(&config).unwrap()) {
            if config[key].is_u64() && key != "num_hidden_layers" {
                config[key] = json!(1 << 22);
            }
        }
        if let Err(error) = Model::from_value(&config) {
            assert!(error.to_string().contains('`'), "{name}: {error}");
        }
    }
}

#[test]
fn a_billion_layers_are_refused_by_name() {
    let mut config = presets::config("llama-3.1-8b").unwrap();
    config["num_hidden_layers"] = json!(1_000_000_000);
    assert!(Model::from_value(&config).unwrap_err().to_string().starts_with("`num_hidden_layers` is 1000000000"));
}

#[test]
fn no_two_families_share_a_name() {
    let names = model_types();
    assert!(names.windows(2).all(|pair| pair[0] != pair[1]));
}

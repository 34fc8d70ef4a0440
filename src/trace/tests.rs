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

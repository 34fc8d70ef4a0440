//! The rules of thumb that other tools use, for comparison with the exact count.

use serde::Serialize;

use super::Outline;
use super::count::{Batch, Size};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Shortcut {
    /// Six FLOPs for each active parameter and token.
    #[serde(rename = "6n")]
    SixN,
    /// GPT-3's layer of 12h² weights, with whole attention squares.
    #[serde(rename = "simplified")]
    Simplified,
}

impl Shortcut {
    pub fn formula(self) -> &'static str {
        match self {
            Self::SixN => "6n = 6 × active parameters × tokens",
            Self::Simplified => "simplified = 3L(24bsh² + 4bs²h) + 6bshV",
        }
    }

    /// FLOPs of a training step.
    pub fn train(self, outline: Outline, size: Size, batch: Batch) -> u128 {
        let [h, layers, vocabulary, s] =
            [outline.hidden, outline.layers, outline.vocabulary, batch.seq_len].map(u128::from);
        let per_token = match self {
            Self::SixN => 6 * size.active_parameters,
            Self::Simplified => 3 * layers * (24 * h * h + 4 * s * h) + 6 * h * vocabulary,
        };
        per_token.saturating_mul(batch.tokens())
    }
}

//! From blocks to a few coefficients, and from those to FLOPs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::graph::{Block, Category, Product, Role, Wire};
use super::lora::{Lora, Tuning};
use super::rate::{Load, Rate, Side};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Train,
    Forward,
}

/// What the backward pass computes again instead of keeping it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Recompute {
    #[default]
    None,
    Attention,
    Full,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Flops {
    /// With the pairs that the attention masks leave visible.
    pub model: f64,
    /// The same count with whole attention squares.
    pub full_attention: f64,
    /// Done on top of `model`.
    pub recomputed: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ByCategory {
    pub linear: f64,
    /// Over the whole square.
    pub attention: f64,
    pub attention_masked: f64,
    pub other: f64,
}

/// FLOPs of one product, each time it runs.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    pub category: Category,
    pub rate: Rate,
    pub forward: u128,
    pub backward: u128,
}

/// The terms of each block, with every weight trained unless there is a `lora`.
pub fn terms<'a>(blocks: &'a [Block], lora: Option<&'a Lora>) -> impl Iterator<Item = (&'a Block, Vec<Term>)> {
    let trains_all = lora.is_none();
    // Whether each side's residual stream needs a gradient by now, and whether the last block's input did.
    let (mut stream, mut last_input) = ([trains_all; 2], trains_all);
    let mut aside = false;
    blocks.iter().map(move |block| {
        let input = if block.parallel { last_input } else { stream[block.side as usize] };
        let mut needed =
            Wire::INPUT.when(input) | Wire::ENCODER_OUTPUT.when(stream[Side::Input as usize]) | Wire::ASIDE.when(aside);
        let output = if block.aside { &mut aside } else { &mut stream[block.side as usize] };
        let mut terms = Vec::new();
        for (index, product) in block.products.iter().enumerate() {
            let tuning = match (lora, &product.matrix) {
                (None, _) => Tuning::Trained,
                (Some(lora), Some(matrix)) => lora.tuning(block, matrix),
                (Some(_), None) => Tuning::Frozen,
            };
            let mut term = term(product, tuning, needed);
            term.backward *= u128::from(!block.forward_only);
            let learns = !block.forward_only && (term.backward > 0 || tuning != Tuning::Frozen);
            needed = needed | Wire::product(index).when(learns);
            *output |= learns;
            terms.push(term);
        }
        last_input = input;
        (block, terms)
    })
}

fn term(product: &Product, tuning: Tuning, needed: Wire) -> Term {
    let needed = needed | Wire::WEIGHT.when(tuning == Tuning::Trained);
    let [left, right] = product.operands.map(|operand| u128::from(operand.touches(needed)));
    let (mut forward, mut backward) = (product.flops, product.flops * (left + right));
    if let (Tuning::Adapted { rank }, Some(matrix)) = (tuning, &product.matrix) {
        let factor = |width: u64| 2 * u128::from(rank) * u128::from(width) * u128::from(matrix.active);
        let down = if matrix.role == Role::Embedding { 0 } else { factor(matrix.inputs) };
        let up = factor(matrix.outputs);
        forward += down + up;
        backward += down * (1 + left) + up * 2;
    }
    Term { category: product.category, rate: product.rate, forward, backward }
}

/// A model's cost, as one coefficient for each rate that occurs in it.
#[derive(Clone, Debug)]
pub struct Cost {
    coefficients: Vec<Coefficient>,
    fixed_length: Option<u64>,
}

#[derive(Clone, Debug)]
struct Coefficient {
    rate: Rate,
    category: Category,
    model: f64,
    recomputed: f64,
}

impl Cost {
    pub(super) fn new(layout: &super::Layout, mode: Mode, lora: Option<&Lora>, recompute: Recompute) -> Self {
        let mut sums = BTreeMap::<(Rate, Category), (u128, u128)>::new();
        for (block, terms) in terms(&layout.blocks, lora) {
            for term in terms {
                let again = match recompute {
                    Recompute::None => false,
                    Recompute::Attention => term.category == Category::Attention,
                    Recompute::Full => block.layer.is_some(),
                };
                let (model, recomputed) = sums.entry((term.rate, term.category)).or_default();
                *model += term.forward;
                if mode == Mode::Train {
                    *model += term.backward;
                    *recomputed += term.forward * u128::from(again);
                }
            }
        }
        let coefficient = |((rate, category), (model, recomputed))| Coefficient {
            rate,
            category,
            model: model as f64,
            recomputed: recomputed as f64,
        };
        Self { coefficients: sums.into_iter().map(coefficient).collect(), fixed_length: layout.fixed_length }
    }

    /// Additive over spans, except for what depends on a document's length other than by its square (windows, pooled
    /// heads, FFTs): that takes `length_squares / tokens` as the length.
    pub fn flops(&self, load: &Load) -> Flops {
        let mut flops = Flops::default();
        for coefficient in &self.coefficients {
            let times = coefficient.rate.times(load);
            flops.model += coefficient.model * times;
            flops.recomputed += coefficient.recomputed * times;
            flops.full_attention += coefficient.model * coefficient.rate.unmasked().times(load);
        }
        flops
    }

    pub fn by_category(&self, load: &Load) -> ByCategory {
        let mut sums = ByCategory::default();
        for Coefficient { rate, category, model, .. } in &self.coefficients {
            match category {
                Category::Linear => sums.linear += model * rate.times(load),
                Category::Other => sums.other += model * rate.times(load),
                Category::Attention => {
                    sums.attention += model * rate.unmasked().times(load);
                    sums.attention_masked += model * rate.times(load);
                }
            }
        }
        sums
    }

    /// How many coefficients it has: a few, and one for each distinct attention mask.
    pub fn terms(&self) -> usize {
        self.coefficients.len()
    }

    /// An encoder-decoder, which needs the decoder's fields of [`Load`].
    pub fn has_decoder(&self) -> bool {
        self.coefficients.iter().any(|coefficient| coefficient.rate == Rate::Tokens(Side::Decoder))
    }

    /// The sequence length, where the config fixes it (an image's patches).
    pub fn fixed_length(&self) -> Option<f64> {
        self.fixed_length.map(|length| length as f64)
    }
}

//! Exact counts for one optimizer step of whole sequences, block by block.

use serde::Serialize;

use super::cost::{Term, terms};
use super::error::{ModelError, Result};
use super::graph::{Block, Category};
use super::lora::Lora;
use super::rate::Load;

/// Squares of lengths up to this are exact in floating point.
pub const MAX_SEQ_LEN: u64 = 1 << 26;

#[derive(Clone, Copy, Debug)]
pub struct Batch {
    pub sequences: u64,
    pub seq_len: u64,
    /// Zero for a model without a decoder of its own.
    pub decoder_seq_len: u64,
}

impl Batch {
    pub fn tokens(&self) -> u128 {
        u128::from(self.sequences) * u128::from(self.seq_len)
    }

    pub fn one_sequence(&self) -> Load {
        let (tokens, decoder) = (self.seq_len as f64, self.decoder_seq_len as f64);
        Load { tokens, length_squares: tokens * tokens, decoder_tokens: decoder, decoder_length: decoder }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Counts {
    pub linear: u128,
    pub attention_masked: u128,
    pub attention_full: u128,
    pub other: u128,
}

impl Counts {
    pub fn masked(&self) -> u128 {
        self.linear + self.attention_masked + self.other
    }

    pub fn full(&self) -> u128 {
        self.linear + self.attention_full + self.other
    }

    fn add(&mut self, category: Category, [masked, full]: [u128; 2]) {
        match category {
            Category::Linear => self.linear += masked,
            Category::Other => self.other += masked,
            Category::Attention => {
                self.attention_masked += masked;
                self.attention_full += full;
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Size {
    pub parameters: u128,
    /// Without the experts that a token is not routed to.
    pub active_parameters: u128,
    pub trainable_parameters: u128,
}

impl Size {
    pub fn of<'a>(blocks: impl IntoIterator<Item = &'a Block>, lora: Option<&Lora>) -> Self {
        let mut size = Self::default();
        blocks.into_iter().for_each(|block| size.add(block, lora));
        size
    }

    fn add(&mut self, block: &Block, lora: Option<&Lora>) {
        let own = block.parameters();
        let [added, added_active, trained] = lora.map_or([0, 0, own.total], |lora| lora.parameters(block));
        self.parameters += own.total + added;
        self.active_parameters += own.active + added_active;
        self.trainable_parameters += if block.forward_only { 0 } else { trained };
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Tally {
    #[serde(flatten)]
    pub size: Size,
    pub forward: Counts,
    /// Forward and backward.
    pub train: Counts,
}

/// All blocks of one label.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub block: String,
    pub count: u64,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct StepCount {
    #[serde(flatten)]
    pub total: Tally,
    pub blocks: Vec<Row>,
}

pub fn count(blocks: &[Block], lora: Option<&Lora>, batch: Batch) -> Result<StepCount> {
    let mut step = StepCount::default();
    for (block, terms) in terms(blocks, lora) {
        let index = step.blocks.iter().position(|row| row.block == block.label).unwrap_or_else(|| {
            step.blocks.push(Row { block: block.label.clone(), count: 0, tally: Tally::default() });
            step.blocks.len() - 1
        });
        step.blocks[index].count += 1;
        for tally in [&mut step.total, &mut step.blocks[index].tally] {
            tally.size.add(block, lora);
            for term in &terms {
                tally.forward.add(term.category, over_batch(term.forward, term, batch)?);
                tally.train.add(term.category, over_batch(term.forward + term.backward, term, batch)?);
            }
        }
    }
    Ok(step)
}

/// With the term's mask, and without it.
fn over_batch(flops: u128, term: &Term, batch: Batch) -> Result<[u128; 2]> {
    // Leaves room to add up the terms of the largest model.
    const MOST: u128 = 1 << 108;
    let each = [term.rate, term.rate.unmasked()].map(|rate| {
        let times = rate.times(&batch.one_sequence()).round() as u128;
        flops.saturating_mul(times).saturating_mul(batch.sequences.into())
    });
    if each[1] > MOST {
        return Err(ModelError::new("the step is too large to count; check the batch size and the sequence length"));
    }
    Ok(each)
}

//! What the collectives of data and context parallelism carry in one optimizer step.

use serde::Serialize;

use super::Model;
use super::count::Size;
use super::error::{ModelError, Result};
use super::lora::Lora;
use super::rate::Side;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    Ddp,
    /// Each layer is a unit of its own; the embedding and the head stay gathered from forward to backward.
    Fsdp {
        reshard: bool,
    },
}

/// Sizes are below 2^20 and lengths below 2^27, which keeps every product within 128 bits.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub data_parallel: u64,
    pub context_parallel: u64,
    pub grad_accum: u64,
    /// Tokens in one micro-batch of one replica, before the context split.
    pub micro_batch_tokens: u64,
    pub parameter_bytes: u64,
    pub gradient_bytes: u64,
    pub activation_bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Transfer {
    pub name: &'static str,
    pub ranks: u64,
    /// The size of the whole tensors that go through the collective.
    pub payload_bytes: u128,
    /// What each rank sends, and receives, when the collective runs as a ring.
    pub bytes_per_rank: u128,
}

impl Transfer {
    /// Each of the `laps` passes a rank's part of the payload to all other ranks.
    fn ring(name: &'static str, ranks: u64, payload_bytes: u128, laps: u128) -> Self {
        let own_part = payload_bytes / u128::from(ranks);
        Self { name, ranks, payload_bytes, bytes_per_rank: laps * (payload_bytes - own_part) }
    }
}

impl Model {
    pub fn transfers(&self, strategy: Strategy, layout: Layout, lora: Option<&Lora>) -> Result<Vec<Transfer>> {
        let mut transfers = self.weight_transfers(strategy, layout, lora);
        transfers.extend(self.ring_attention(layout)?);
        transfers.retain(|transfer| transfer.ranks > 1);
        Ok(transfers)
    }

    /// Context-parallel ranks hold the same weights, so they take part in these too.
    fn weight_transfers(&self, strategy: Strategy, layout: Layout, lora: Option<&Lora>) -> Vec<Transfer> {
        let blocks = &self.layout.blocks;
        let ranks = layout.data_parallel * layout.context_parallel;
        let whole = Size::of(blocks, lora);
        let gradients = whole.trainable_parameters * u128::from(layout.gradient_bytes);
        let Strategy::Fsdp { reshard } = strategy else {
            return vec![Transfer::ring("gradient_all_reduce", ranks, gradients, 2)];
        };
        let each_micro_batch =
            |name, bytes: u128| Transfer::ring(name, ranks, bytes * u128::from(layout.grad_accum), 1);
        let gather = |name, size: Size| each_micro_batch(name, size.parameters * u128::from(layout.parameter_bytes));
        let layers = Size::of(blocks.iter().filter(|block| block.layer.is_some()), lora);
        let mut transfers = vec![gather("forward_all_gather", whole)];
        transfers.extend(reshard.then(|| gather("backward_all_gather", layers)));
        transfers.push(each_micro_batch("gradient_reduce_scatter", gradients));
        transfers
    }

    /// Keys and values go round once in the forward pass, and again with their gradients in the backward pass.
    fn ring_attention(&self, layout: Layout) -> Result<Vec<Transfer>> {
        let blocks = &self.layout.blocks;
        let ranks = layout.context_parallel;
        if ranks > 1 && blocks.iter().any(|block| block.side == Side::Decoder) {
            return Err(ModelError::new("context parallelism is not modelled for an encoder-decoder"));
        }
        let width: u128 = blocks.iter().map(|block| u128::from(block.kv_width)).sum();
        let tokens = u128::from(layout.micro_batch_tokens) * u128::from(layout.grad_accum);
        let bytes = width * tokens * u128::from(layout.activation_bytes);
        Ok(vec![
            Transfer::ring("ring_attention_forward", ranks, bytes, 1),
            Transfer::ring("ring_attention_backward", ranks, 2 * bytes, 1),
        ])
    }

    /// Whether some mixer passes a state from token to token, which ring attention does not cover.
    pub fn has_recurrence(&self) -> bool {
        let mut products = self.layout.blocks.iter().filter(|it| it.layer.is_some()).flat_map(|it| &it.products);
        products.any(|product| product.category == super::graph::Category::Other)
    }
}

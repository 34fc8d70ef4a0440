//! The FLOPs of fused attention, in PyTorch's operators and in flash-attn's.

use super::Shape;
use super::arguments::{Call, elements};
use super::formulas::Work;

const QUERY: &[&str] = &["query", "q"];

/// Takes the heads before the positions. All others take them after.
fn has_heads_first(call: &Call) -> bool {
    call.name.contains("_scaled_dot_product") || call.name.contains("_cudnn_attention")
}

pub fn fused(call: &Call) -> Option<Work> {
    if call.shape(&["block_table", "page_table"]).is_some() {
        return None; // The keys are a pool of pages, of which an unknown part is read.
    }
    let (query, key, value) = (call.shape(QUERY)?, call.shape(&["key", "k"])?, call.shape(&["value", "v"])?);
    let offsets = call.shape(&["cum_seq_q", "cu_seqlens_q"]).filter(|offsets| offsets[0] > 1);
    let from_end = if has_heads_first(call) && offsets.is_none() { 1 } else { 2 };
    let (queries, keys) = (*query.iter().nth_back(from_end)?, *key.iter().nth_back(from_end)?);
    let (shape, sequences) = match offsets {
        Some(offsets) => {
            let (sequences, longest) = (offsets[0] - 1, call.value(&["max_q", "max_seqlen_q"]).as_u64());
            (Shape::PackedAttention { tokens: queries, longest: longest.unwrap_or(queries), sequences }, sequences)
        }
        None => (Shape::Attention { batch: if query.len() > 2 { query[0] } else { 1 }, queries, keys }, 1),
    };
    let (queries, keys) = (queries as f64 / sequences as f64, keys as f64 / sequences as f64);
    let (width, rows) = query.split_last()?;
    let forward = 2.0 * elements(rows) * keys * (width + value.last()?) as f64;
    let is_backward = call.name.contains("backward") || call.name.ends_with("bwd");
    Some(Work {
        is_backward,
        visible_share: Mask::of(call).share(queries, keys),
        // The backward kernels also compute the scores again, which is not model work.
        ..Work::new(
            shape,
            if is_backward { 2.0 * forward } else { forward },
            call.inputs.precision(call.position(QUERY)?),
        )
    })
}

/// The attention inside the fast path of `nn.MultiheadAttention`, which takes batch, position and width.
pub fn multi_head(call: &Call) -> Option<Work> {
    let (query, key) = (call.inputs.shape(0)?, call.inputs.shape(1)?);
    let shape = Shape::Attention { batch: query[0], queries: *query.get(1)?, keys: *key.get(1)? };
    Some(Work::new(shape, 4.0 * elements(&query) * key[1] as f64, call.inputs.precision(0)))
}

/// How many keys a query sees on each side of its own position. `None` is all.
struct Mask {
    left: Option<u64>,
    right: Option<u64>,
    /// The last query stands at the last key. Otherwise the first stands at the first.
    aligned_at_end: bool,
}

impl Mask {
    fn of(call: &Call) -> Mask {
        let (kind, window) = (call.value(&["custom_mask_type"]).as_u64(), call.value(&["window_size"]));
        let is_causal = call.value(&["is_causal", "causal"]) == true || matches!(kind, Some(1 | 2));
        let left = call.value(&["window_size_left"]).as_u64().or(window[0].as_u64());
        let right = call.value(&["window_size_right"]).as_u64().or(window[1].as_u64());
        Mask {
            // A single number counts the query's own position too.
            left: left.or(window.as_u64().and_then(|size| size.checked_sub(1))),
            right: if is_causal { Some(0) } else { right },
            aligned_at_end: !has_heads_first(call) && kind != Some(1),
        }
    }

    fn share(&self, queries: f64, keys: f64) -> f64 {
        let triangle = |side: f64| side.max(0.0) * (side + 1.0) / 2.0;
        // The pairs in which the key is at most `distance` after the query.
        let within = |distance: f64| {
            let distance = distance.clamp(-queries, keys);
            triangle(queries + distance) - triangle(queries + distance - keys) - triangle(distance)
        };
        let own = if self.aligned_at_end { keys - queries } else { 0.0 };
        let seen = self.right.map_or(queries * keys, |right| within(own + right as f64));
        let passed = self.left.map_or(0.0, |left| within(own - left as f64 - 1.0));
        if queries * keys > 0.0 { ((seen - passed) / (queries * keys)).clamp(0.0, 1.0) } else { 1.0 }
    }
}

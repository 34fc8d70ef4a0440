//! The FLOPs of one operator, from its arguments. A multiply-add is two.

use super::arguments::{Call, elements};
use super::{Shape, attention};

#[derive(Clone, Debug)]
pub struct Work {
    pub shape: Shape,
    pub flops: f64,
    /// The share of `flops` that causal masks and windows leave.
    pub visible_share: f64,
    pub precision: Option<&'static str>,
    /// The operator exists only to compute gradients.
    pub is_backward: bool,
    /// Whether the left and the right operand of a product are stored by columns.
    pub transposed: [bool; 2],
    /// The shapes of the weights, where `shape` does not tell them.
    pub weights: Vec<Vec<u64>>,
    /// Where the right operand of a product, or a convolution's weight, lay.
    pub storage: Option<u64>,
    /// Results that the operator computes whether they are needed or not, each with FLOPs that `flops` leaves out.
    pub if_needed: Vec<(usize, f64)>,
}

impl Work {
    pub fn new(shape: Shape, flops: f64, precision: Option<&'static str>) -> Work {
        let (weights, if_needed) = (Vec::new(), Vec::new());
        Work {
            shape,
            flops,
            visible_share: 1.0,
            precision,
            is_backward: false,
            transposed: [false; 2],
            weights,
            storage: None,
            if_needed,
        }
    }

    fn product([batch, rows, inner, columns]: [u64; 4], precision: Option<&'static str>) -> Work {
        let flops = 2.0 * elements(&[batch, rows, inner, columns]);
        Work::new(Shape::Product { batch, rows, inner, columns }, flops, precision)
    }
}

/// Gives `None` for arguments that it does not understand.
pub type Formula = fn(&Call) -> Option<Work>;

pub fn find(name: &str) -> Option<Formula> {
    let (library, operator) = name.split_once("::")?;
    // An in-place form ends with an underscore.
    Some(match (library, operator.trim_end_matches('_')) {
        ("aten", "mm" | "bmm" | "mv" | "dot" | "vdot" | "_int_mm" | "_scaled_mm" | "_scaled_mm_v2")
        | ("aten", "_grouped_mm" | "_scaled_grouped_mm" | "_scaled_grouped_mm_v2")
        | ("transformers", "grouped_mm_fallback") => |call| product(call, 0),
        ("aten", "addmm" | "baddbmm" | "addbmm" | "addmv" | "_addmm_activation") => |call| product(call, 1),
        ("aten", "mkldnn_linear" | "_mixed_dtypes_linear" | "_dyn_quant_matmul_4bit" | "_weight_int8pack_mm")
        | (
            "aten",
            "_weight_int4pack_mm" | "_weight_int4pack_mm_for_cpu" | "_weight_int4pack_mm_with_scales_and_zeros",
        )
        | ("mkldnn", "_linear_pointwise")
        | ("mkl", "_mkl_linear")
        | ("onednn", "qlinear_pointwise")
        | ("quantized", "linear" | "linear_relu" | "linear_dynamic" | "linear_dynamic_fp16") => packed_linear,
        ("bitsandbytes", "gemm_4bit" | "gemv_4bit") => |call| linear(call, call.inputs.integers(2)?),
        ("bitsandbytes", "int8_linear_matmul" | "int8_scaled_mm") => |call| linear(call, call.inputs.shape(1)?),
        ("bitsandbytes", "int8_mixed_scaled_mm") => |call| linear(call, call.inputs.shape(2)?),
        ("transformers", "grouped_mm_fallback_backward") => |call| Some(gradients(product(call, 0)?, 2.0)),
        ("aten", "mkldnn_linear_backward") => {
            |call| Some(gradients(linear(call, call.inputs.shape(2)?)?, wanted(call, 0) + wanted(call, 1)))
        }
        ("aten", "_trilinear") => trilinear,
        ("aten", "convolution" | "_convolution" | "cudnn_convolution" | "cudnn_convolution_relu")
        | ("aten", "cudnn_convolution_add_relu" | "miopen_convolution" | "mkldnn_convolution")
        | ("mkldnn", "_convolution_pointwise") => convolution,
        ("aten", "convolution_backward") => convolution_backward,
        ("aten", "_cudnn_rnn" | "miopen_rnn" | "_cudnn_rnn_backward" | "miopen_rnn_backward") => recurrent_stack,
        ("aten", "mkldnn_rnn_layer" | "mkldnn_rnn_layer_backward") => recurrent_layer,
        ("aten", "_native_multi_head_attention") => attention::multi_head,
        ("aten", operator) if is_fused_attention(operator) => attention::fused,
        (_, "_flash_attn_forward" | "_flash_attn_backward" | "fwd" | "bwd")
        | (_, "_flash_attn_varlen_forward" | "_flash_attn_varlen_backward" | "varlen_fwd" | "varlen_bwd")
            if library.contains("flash_attn") =>
        {
            attention::fused
        }
        _ => return None,
    })
}

fn is_fused_attention(operator: &str) -> bool {
    ["_scaled_dot_product_", "_flash_attention_", "_efficient_attention_", "_cudnn_attention_"]
        .iter()
        .any(|start| operator.starts_with(start))
}

/// Whether an operator without a formula is likely to hold FLOPs.
pub fn suggests_work(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let mut words = name.split(|letter: char| !letter.is_ascii_alphabetic());
    match name.strip_prefix("aten::") {
        // PyTorch's other operators of such names only choose a kernel, or prepare its arguments.
        Some(operator) => ["sparse_mm", "sparse_addmm", "semi_structured"].iter().any(|part| operator.contains(part)),
        // Inductor names a kernel after all that it was fused from, but only its templates multiply matrices.
        None if name.starts_with("triton_") && !name.contains("::") => name.starts_with("triton_tem"),
        None => {
            ["attn", "attention", "gemm", "matmul", "scan", "flex", "fmha", "conv1d", "conv2d", "conv3d"]
                .iter()
                .any(|part| name.contains(part))
                || words.any(|word| matches!(word, "mm" | "bmm" | "gmm" | "conv" | "convolution"))
        }
    }
}

/// Of the argument at `first` and the next. Either may be a stack of matrices, a matrix or a vector.
fn product(call: &Call, first: usize) -> Option<Work> {
    let (left, right) = (call.inputs.shape(first)?, call.inputs.shape(first + 1)?);
    let precision = call.inputs.precision(first);
    // A matrix beside a stack is split among its groups, so each row meets one matrix.
    let batch = if left.len() == 3 && right.len() == 3 { left[0] } else { 1 };
    let rows = left.iter().nth_back(1).copied().unwrap_or(1);
    let inner = left.last()? * if precision == Some("fp4") { 2 } else { 1 }; // Two values share an element.
    let columns = if right.len() > 1 { *right.last()? } else { 1 };
    Some(Work {
        transposed: [call.inputs.is_transposed(first), call.inputs.is_transposed(first + 1)],
        storage: call.inputs.storage(first + 1),
        weights: if right.len() > left.len() { vec![right] } else { Vec::new() },
        ..Work::product([batch, rows, inner, columns], precision)
    })
}

/// The first argument times a weight of this shape, outputs first.
fn linear(call: &Call, weight: Vec<u64>) -> Option<Work> {
    let input = call.inputs.shape(0)?;
    let (&inner, rows) = input.split_last()?;
    let work = Work::product([1, elements(rows) as u64, inner, *weight.first()?], call.inputs.precision(0));
    // The weight has a row for each output. That tells a square layer from its input's gradient.
    Some(Work { transposed: [false, true], ..work })
}

/// A packed weight has a shape of its own, so the result tells the width.
fn packed_linear(call: &Call) -> Option<Work> {
    linear(call, vec![*call.outputs.shape(0)?.last()?])
}

/// The backward operator of a forward one. Each gradient costs as much as that.
fn gradients(forward: Work, count: f64) -> Work {
    Work { flops: count * forward.flops, is_backward: true, ..forward }
}

/// 1 if a backward operator is asked for this gradient, and else 0.
fn wanted(call: &Call, index: usize) -> f64 {
    f64::from(call.value(&["output_mask"])[index] == true)
}

/// `nn.Bilinear` and each of its gradients: a multiply-add for each row and element of the weight.
fn trilinear(call: &Call) -> Option<Work> {
    let mut sizes = [1; 4];
    for operand in 0..3 {
        let (shape, absent) = (call.inputs.shape(operand)?, call.inputs.integers(operand + 3)?);
        for (dimension, size) in (0..4).filter(|dimension| !absent.contains(dimension)).zip(shape) {
            sizes[dimension as usize] = size;
        }
    }
    let [rows, columns, left, right] = sizes;
    Some(Work::product([1, rows, left.checked_mul(right)?, columns], call.inputs.precision(0)))
}

fn convolution(call: &Call) -> Option<Work> {
    convolution_of(call, 0, call.outputs.shape(0)?)
}

fn convolution_backward(call: &Call) -> Option<Work> {
    Some(gradients(convolution_of(call, 1, call.inputs.shape(0)?)?, wanted(call, 0) + wanted(call, 1)))
}

/// Each weight is used once at each position of the output, or of the input if transposed. That holds for any groups.
fn convolution_of(call: &Call, first: usize, output: Vec<u64>) -> Option<Work> {
    let (input, weight) = (call.inputs.shape(first)?, call.inputs.shape(first + 1)?);
    let positions = if call.value(&["transposed"]) == true { &input } else { &output }.get(2..)?;
    let flops = 2.0 * input[0] as f64 * elements(positions) * elements(&weight);
    let work = Work::new(Shape::Convolution { batch: input[0] }, flops, call.inputs.precision(first));
    Some(Work { weights: vec![weight], storage: call.inputs.storage(first + 1), ..work })
}

/// All layers and directions of an RNN, GRU or LSTM in one operator.
fn recurrent_stack(call: &Call) -> Option<Work> {
    let (input, state) = (call.inputs.shape(0)?, call.shape(&["hx"])?);
    let (&width, rows) = input.split_last()?;
    let rows = elements(rows);
    let directions = if call.value(&["bidirectional"]) == true { 2 } else { 1 };
    // Each layer and direction has a matrix for its input, one for its state, then two biases and a projection if any.
    let tensors = call.inputs.shapes(1).filter(|tensors| tensors.len() <= 512)?;
    let each = usize::try_from(call.value(&["weight_stride0"]).as_u64()?).ok().filter(|&each| each >= 2)?;
    let is_matrix = |place: usize| place < 2 || (each % 2 == 1 && place == each - 1);
    let weights: Vec<_> = (0..tensors.len()).filter(|at| is_matrix(at % each)).map(|at| tensors[at].clone()).collect();
    let forward = 2.0 * rows * weights.iter().map(|weight| elements(weight)).sum::<f64>();
    let work = Work { weights, ..Work::new(Shape::Recurrent { rows: rows as u64 }, forward, call.inputs.precision(0)) };
    if !call.name.ends_with("backward") {
        return Some(work);
    }
    let gates = elements(tensors.first()?) / width.max(1) as f64;
    let to_input = 2.0 * rows * gates * (width * directions) as f64;
    let to_first_state = 2.0 * gates * elements(&state);
    let unneeded = to_input * (1.0 - wanted(call, 0)) + to_first_state * (1.0 - wanted(call, 1));
    Some(Work { flops: (forward - unneeded).max(0.0) + forward * wanted(call, 3), is_backward: true, ..work })
}

/// One layer and direction of an LSTM on a CPU. Its backward operator is not told which gradients are needed.
fn recurrent_layer(call: &Call) -> Option<Work> {
    let (input, state) = (call.inputs.shape(0)?, call.inputs.shape(5)?);
    let (rows, weights) = (elements(input.split_last()?.1), vec![call.inputs.shape(1)?, call.inputs.shape(2)?]);
    let [of_input, of_state] = [0, 1].map(|index| 2.0 * rows * elements(&weights[index]));
    let first_step = (2.0 * state[0] as f64 * elements(&weights[1])).min(of_state);
    let shape = Shape::Recurrent { rows: rows as u64 };
    let work = Work { weights, ..Work::new(shape, of_input + of_state, call.inputs.precision(0)) };
    if !call.name.ends_with("backward") {
        return Some(work);
    }
    let if_needed = vec![(0, of_input), (1, of_input), (2, of_state), (5, first_step)];
    Some(Work { flops: of_state - first_step, is_backward: true, if_needed, ..work })
}

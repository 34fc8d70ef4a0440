//! What a kernel's name says of it, and a short form of that name.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::event::Category;
use crate::text;

const MAX_SHOWN_BYTES: usize = 72;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Class {
    Matmul,
    Attention,
    Convolution,
    MemoryBound,
    Optimizer,
    Communication,
    Copies,
    #[serde(other)]
    Other,
}

impl Class {
    pub fn title(self) -> &'static str {
        match self {
            Class::Matmul => "matrix products",
            Class::Attention => "attention",
            Class::Convolution => "convolutions",
            Class::MemoryBound => "memory-bound",
            Class::Optimizer => "optimizer",
            Class::Communication => "communication",
            Class::Copies => "copies",
            Class::Other => "other",
        }
    }

    pub fn is_compute(self) -> bool {
        !matches!(self, Class::Communication | Class::Copies)
    }

    /// Whether its work counts towards MFU.
    pub fn multiplies(self) -> bool {
        matches!(self, Class::Matmul | Class::Attention | Class::Convolution)
    }
}

/// Words of a kernel's name in lower case, without its parameters. The first row that has one of them decides.
const CLASSES: &[(Class, &str)] = &[
    // Inductor names a kernel after all that it was fused from, and the others have misleading words too.
    (Class::MemoryBound, "triton_poi triton_red triton_per reshape_and_cache elementwise_kernel"),
    (Class::Copies, "__amd_rocclr_copy memory_copy_"),
    (Class::Communication, "nccl rccl msccl nvshmem dpsk::ep deep_ep cross_device_reduce multimem userbuffers_"),
    (
        Class::Communication,
        "all_reduce allreduce all_gather allgather reduce_scatter reducescatter all_to_all alltoall",
    ),
    (Class::Attention, "flash fmha attention attn sdpa"),
    (Class::Convolution, "fprop dgrad wgrad implicit_gemm implicitgemm implicit_convolve scudnn hcudnn cutlass_cudnn"),
    (Class::Convolution, "igemm_ winograd conv2d conv3d _conv_ conv_depthwise miopenconv xdlops_bwd_weight"),
    (Class::Matmul, "gemm gemv nvjet cijk_ bmm_ matmul splitkreduce triton_tem triton_mm"),
    (Class::Optimizer, "adam lamb_ sgd adagrad rmsprop"),
    (
        Class::MemoryBound,
        "multi_tensor_apply elementwise reduce_kernel catarray norm bn_ softmax nll_loss cross_entropy",
    ),
    (Class::MemoryBound, "nchwtonhwc nhwctonchw transpose subtensorop index gather scatter embedding pool dropout"),
    (Class::MemoryBound, "copy cast fill quant rotary rope silu gelu swiglu permute upsample cub:: rocprim:: triton_"),
];
/// These only run what their template names.
const WRAPPERS: [&str; 5] = ["Kernel", "Kernel2", "device_kernel", "kentry", "kernel"];
/// Of the words in a template that end like an operation's name, those that stand for any operation.
const GENERIC: [&str; 6] =
    ["gpu_kernel", "BinaryFunctor", "AUnaryFunctor", "BUnaryFunctor", "ReduceOp", "func_wrapper"];

pub struct KernelName {
    pub shown: String,
    pub class: Class,
    /// It treats many tensors in one launch.
    pub is_batched: bool,
    /// A product on tensor cores that loads less than 16 bytes at a time.
    pub is_unaligned: bool,
    /// `fp32` or `tf32`, for a product of 32-bit numbers.
    pub wide_precision: Option<&'static str>,
}

impl KernelName {
    pub fn new(name: &str, category: Category) -> KernelName {
        let name = text::shortened(name, 4096).replace("(anonymous namespace)::", "");
        let (path, template) = match category {
            Category::Kernel => demangled(&name).unwrap_or_else(|| split(&name)),
            _ => (name.clone(), String::new()),
        };
        let function = path.rsplit("::").next().unwrap_or_default();
        let is_wrapper = WRAPPERS.contains(&function);
        let telling = if is_wrapper { format!("{path} {template}") } else { path.clone() }.to_ascii_lowercase();
        let has = |words: &str| words.split(' ').any(|word| telling.contains(word));
        let class = match category {
            Category::Copy => Class::Copies,
            Category::Fill => Class::MemoryBound,
            _ => CLASSES.iter().find(|(_, words)| has(words)).map_or(Class::Other, |(class, _)| *class),
        };
        let wide_precision = match () {
            () if has("tf32") || (has("tensorop_s1688gemm") && !has("f16")) => Some("tf32"),
            () if has("sgemm scudnn f32f32_f32f32") => Some("fp32"),
            () if class == Class::Convolution && template.starts_with("<float,") => Some("fp32"),
            () => None,
        };
        let narrow = if wide_precision.is_some() { &["align1", "align2"][..] } else { &["align1", "align2", "align4"] };
        let is_unaligned =
            has("tensorop") && words(&telling).flat_map(|word| word.split('_')).any(|it| narrow.contains(&it));
        let shown = match operation(&template) {
            _ if is_wrapper => wrapped(&template).unwrap_or(&path).to_owned(),
            Some(operation) if has("elementwise_kernel") => format!("element-wise {operation}"),
            Some(operation) if has("reduce_kernel multi_tensor_apply") => format!("{} {operation}", plain(function)),
            _ if function.is_empty() => name.clone(),
            _ => function.to_owned(),
        };
        KernelName {
            shown: text::shortened(&shown, MAX_SHOWN_BYTES),
            class,
            is_batched: has("multi_tensor triton_for"),
            is_unaligned,
            wide_precision,
        }
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

/// A C++ function's path and its template's arguments, without the result's type and the parameters.
/// What does not read as C++ is all path.
fn split(name: &str) -> (String, String) {
    let (mut start, mut template, mut angles, mut parentheses) = (0, None, 0, 0);
    let has_result = name.starts_with("void ") || name.starts_with("std::enable_if");
    let mut end = name.len();
    for (at, letter) in name.char_indices() {
        match letter {
            '(' if angles == 0 => {
                end = at;
                break;
            }
            '(' => parentheses += 1,
            ')' => parentheses -= 1,
            '<' if parentheses == 0 => (template, angles) = (template.or(Some(at)), angles + 1),
            '>' if parentheses == 0 => angles -= 1,
            ' ' if angles == 0 && has_result => (start, template) = (at + 1, None),
            _ => {}
        }
    }
    let (path, template) = name[start..end].split_at(template.unwrap_or(end) - start);
    if path.is_empty() || path.contains(' ') { (name.into(), String::new()) } else { (path.into(), template.into()) }
}

/// The same of a name that was too long for the profiler to demangle. Each word follows its length, as in `3foo`.
fn demangled(name: &str) -> Option<(String, String)> {
    let mut rest = name.strip_prefix("_Z")?.trim_start_matches(['N', 'L']);
    let (mut path, mut template, mut in_template) = (Vec::new(), Vec::new(), false);
    while let Some(first) = rest.chars().next() {
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        let word = rest[..digits].parse::<usize>().ok().and_then(|length| rest[digits..].get(..length));
        match word.filter(|word| word.len() > 1 && !word.starts_with(['E', '_']) || word.len() > 8) {
            Some(word) => {
                if in_template { &mut template } else { &mut path }.push(word);
                rest = &rest[digits + word.len()..];
            }
            None => (in_template, rest) = (true, &rest[digits.max(first.len_utf8())..]),
        }
    }
    (!path.is_empty()).then(|| (path.join("::"), template.join("::")))
}

/// The first word of a wrapper's template that is no namespace.
fn wrapped(template: &str) -> Option<&str> {
    let is_name = |word: &&str| word.len() > 24 || word.starts_with(|first: char| first.is_ascii_uppercase());
    words(template).find(is_name)
}

/// What a general kernel applies to each element, as `mul` in `BinaryFunctor<float, MulFunctor<float>>`.
fn operation(template: &str) -> Option<String> {
    let is_operation = |word: &&str| {
        ["unctor", "_kernel", "Ops", "_cuda", "_impl"].iter().any(|part| word.contains(part))
            && !GENERIC.iter().any(|generic| word.starts_with(generic))
    };
    words(template).find(is_operation).map(plain).filter(|word| !word.is_empty())
}

/// `direct_copy` for `direct_copy_kernel_cuda`, and `add` for `CUDAFunctor_add`.
fn plain(word: &str) -> String {
    let mut word = word.to_owned();
    for filler in ["CUDAFunctorOnSelf", "CUDAFunctor", "Functor", "functor", "kernel", "cuda", "impl", "Ops"] {
        word = word.replace(filler, "");
    }
    word.split('_').filter(|part| !part.is_empty()).collect::<Vec<_>>().join("_")
}

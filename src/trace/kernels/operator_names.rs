//! What the name of an operator, an annotation or a call to the driver says of it.

use super::event::Category;
use crate::text;
use crate::trace::formulas;

/// Operators that launch nothing, and make up half of a trace.
const VIEWS: &str = "alias as_strided as_strided_ detach empty empty_like empty_strided expand narrow permute resize_ \
                     result_type select slice squeeze t transpose unsqueeze view _reshape_alias _unsafe_view";
/// No gradient is made of these, so in a backward pass they are a forward pass that runs again.
const LAYERS: &str = "linear conv1d conv2d conv3d layer_norm rms_norm batch_norm scaled_dot_product_attention";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// `ProfilerStep#N`.
    Step(u32),
    Loader,
    Optimizer,
    /// The autograd engine's turn for one node.
    Backward,
    /// It has a formula for its FLOPs.
    Product {
        is_batched: bool,
    },
    Layer,
    Softmax,
    MathAttention,
    Collective,
    /// A collective that runs on the host.
    HostCollective,
    Collector,
    Compiler,
    Profiler,
    View,
    Annotation,
    Other,
}

pub struct OperatorName {
    pub text: String,
    pub role: Role,
    pub is_aten: bool,
}

impl OperatorName {
    pub fn is_collector(name: &[u8]) -> bool {
        name == b"Python GC" || name == b"<built-in function collect>"
    }

    pub fn new(name: &str, category: Category) -> OperatorName {
        let aten = name.strip_prefix("aten::");
        let is_among = |list: &str| aten.is_some_and(|aten| list.split(' ').any(|listed| listed == aten));
        let starts = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        let role = match name.strip_prefix("ProfilerStep#") {
            Some(number) => Role::Step(number.parse().unwrap_or(0)),
            _ if category == Category::Overhead => Role::Profiler,
            _ if Self::is_collector(name.as_bytes()) => Role::Collector,
            _ if starts(&["enumerate(DataLoader)", "enumerate(DataPipe)"]) => Role::Loader,
            _ if starts(&["Optimizer.step#"]) => Role::Optimizer,
            _ if starts(&["autograd::engine::evaluate_function"]) => Role::Backward,
            _ if starts(&["record_param_comms", "symm_mem::"]) => Role::Collective,
            _ if starts(&["gloo:"]) => Role::HostCollective,
            _ if name.ends_with("(dynamo_timed)") => Role::Compiler,
            _ if is_among(VIEWS) => Role::View,
            _ if is_among(LAYERS) => Role::Layer,
            _ if is_among("_softmax") => Role::Softmax,
            _ if is_among("_scaled_dot_product_attention_math") => Role::MathAttention,
            _ if formulas::find(name).is_some() => Role::Product { is_batched: is_among("bmm baddbmm") },
            _ if category == Category::Annotation => Role::Annotation,
            _ => Role::Other,
        };
        OperatorName { text: text::shortened(name, 80), role, is_aten: aten.is_some() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallKind {
    Launch,
    /// The host waits for the device. A copy that does so also launches.
    Wait,
    Allocation,
}

impl CallKind {
    /// `None` for a call that neither launches nor takes time.
    pub fn of(name: &str) -> Option<CallKind> {
        let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
        match name {
            "cudaMemcpy" | "hipMemcpy" | "hipMemcpyWithStream" => Some(CallKind::Wait),
            _ if has(&["Synchronize"]) => Some(CallKind::Wait),
            _ if has(&["Get", "Query", "Capturing", "Event", "Occupancy", "Attribute", "Peek"]) => None,
            _ if has(&["Malloc", "Free", "Alloc", "MemCreate", "MemMap", "MemUnmap", "MemRelease", "MemSetAccess"]) => {
                Some(CallKind::Allocation)
            }
            _ => Some(CallKind::Launch),
        }
    }
}

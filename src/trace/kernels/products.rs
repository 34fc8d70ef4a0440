//! The FLOPs of an operator in a trace, by the formulas of the recorded count.
//!
//! Unlike a recording, a trace has neither an operator's results nor the names of its arguments. They are added here.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Class;
use crate::trace::arguments::{Arguments, Call};
use crate::trace::{Shape, formulas};

/// The arguments of operators whose formulas look for them by name, as far as they are needed.
const ARGUMENTS: &[(&str, &str)] = &[
    ("aten::convolution", "input weight bias stride padding dilation transposed"),
    ("aten::convolution_backward", "grad input weight _ stride padding dilation transposed _ groups output_mask"),
    ("aten::_scaled_dot_product_flash_attention", "query key value dropout is_causal"),
    ("aten::_scaled_dot_product_flash_attention_backward", "grad query key value _ _ _ _ _ _ dropout is_causal"),
    ("aten::_scaled_dot_product_efficient_attention", "query key value bias _ dropout is_causal"),
    ("aten::_scaled_dot_product_efficient_attention_backward", "grad query key value bias _ _ _ _ dropout _ is_causal"),
    ("aten::_scaled_dot_product_cudnn_attention", "query key value bias _ dropout is_causal"),
    (
        "aten::_scaled_dot_product_cudnn_attention_backward",
        "grad query key value _ _ _ _ bias _ _ _ _ dropout is_causal",
    ),
    ("flash_attn::_flash_attn_forward", "q k v dropout scale causal window_size_left window_size_right"),
    (
        "flash_attn::_flash_attn_backward",
        "grad q k v _ _ _ _ _ dropout scale causal window_size_left window_size_right",
    ),
];

/// Parallel lists with an entry for each argument, left as text until an operator needs them.
#[derive(Default)]
pub struct Shapes<'a> {
    pub sizes: Option<&'a RawValue>,
    pub types: Option<&'a RawValue>,
    /// Python's spelling of each argument that is no tensor.
    pub values: Option<&'a RawValue>,
}

impl Shapes<'_> {
    pub fn are_recorded(&self) -> bool {
        self.sizes.is_some()
    }

    /// The same for all calls of this operator that cost the same.
    pub fn key(&self, operator: u32) -> Vec<u8> {
        let lists = [&self.sizes, &self.types, &self.values].into_iter().flatten();
        lists.fold(operator.to_le_bytes().into(), |key: Vec<u8>, list| [&key, list.get().as_bytes()].concat())
    }
}

fn list<T: serde::de::DeserializeOwned>(text: Option<&RawValue>) -> Vec<T> {
    text.and_then(|text| serde_json::from_str(text.get()).ok()).unwrap_or_default()
}

pub struct Product {
    pub class: Class,
    /// Under its causal mask or window, whose hidden half a fused kernel skips.
    pub flops: f64,
    pub precision: Option<&'static str>,
    /// For people: `8192×1536 @ 1536×4096`.
    pub shape: String,
    /// A size of a 16-bit product that keeps its rows from starting on multiples of 16 bytes.
    pub odd_size: Option<u64>,
}

impl Product {
    pub fn new(name: &str, shapes: &Shapes) -> Option<Product> {
        let sizes: Vec<Value> = list(shapes.sizes);
        let types: Vec<_> = list::<String>(shapes.types).iter().map(|it| format!("Tensor({it})")).collect();
        let parsed = |text: &String| serde_json::from_str(&text.to_ascii_lowercase()).unwrap_or_default();
        let values: Vec<Value> = list(shapes.values).iter().map(parsed).collect();
        let names = ARGUMENTS.iter().find(|(operator, _)| *operator == name).map(|(_, names)| *names);
        // Without the values, a mask or a gradient that is not wanted would be counted.
        if names.is_some() && values.iter().all(Value::is_null) {
            return None;
        }
        let schema = format!("(_ {})", names.unwrap_or_default().replace(' ', ", _ ")) + " ->";
        let inputs = &Arguments::new(values, sizes, types);
        let result = (name == "aten::convolution").then(|| convolved(inputs)).flatten();
        let outputs = &Arguments::new(Vec::new(), vec![json!(result)], Vec::new());
        let call = Call { name, schema: &schema, inputs, outputs };
        let work = formulas::find(name)?(&call).filter(|work| work.flops > 0.0)?;
        let spelt = |sizes: &[u64]| sizes.iter().map(u64::to_string).collect::<Vec<_>>().join("×");
        let mut odd_size = None;
        let (class, shape) = match work.shape {
            Shape::Product { batch, rows, inner, columns } => {
                let is_narrow = matches!(work.precision, Some("bf16" | "fp16"));
                odd_size = [inner, columns].into_iter().find(|size| is_narrow && *size > 64 && !size.is_multiple_of(8));
                let stack = if batch > 1 { format!("{batch}×") } else { String::new() };
                (Class::Matmul, format!("{stack}{rows}×{inner} @ {inner}×{columns}"))
            }
            Shape::Convolution { .. } if names.is_some() => {
                (Class::Convolution, format!("{} ∗ {}", spelt(&call.shape(&["input"])?), spelt(work.weights.first()?)))
            }
            Shape::Attention { .. } if names.is_some() => (Class::Attention, spelt(&call.shape(&["query", "q"])?)),
            _ => return None,
        };
        Some(Product { class, flops: work.flops * work.visible_share, precision: work.precision, shape, odd_size })
    }
}

/// The shape of a convolution's result. That of a transposed one is not used.
fn convolved(inputs: &Arguments) -> Option<Vec<u64>> {
    let (mut shape, weight) = (inputs.shape(0)?, inputs.shape(1)?);
    if inputs.value(6) == true {
        return Some(shape);
    }
    for (axis, size) in shape.iter_mut().enumerate().skip(2) {
        // One number stands for all axes.
        let setting = |index| inputs.integers(index).and_then(|list| list.get(axis - 2).or(list.first()).copied());
        let reach = setting(5)?.checked_mul(weight.get(axis)?.checked_sub(1)?)?.checked_add(1)?;
        *size = (*size + 2 * setting(4)?).checked_sub(reach)?.checked_div(setting(3)?)? + 1;
    }
    Some(shape)
}

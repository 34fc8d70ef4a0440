//! An operator's arguments or results, as PyTorch's recorders write them.

use serde::Deserialize;
use serde_json::Value;

/// No tensor is larger, which keeps all products of sizes finite.
const MAX_ELEMENTS: f64 = 1e15;
const MAX_DIMENSIONS: usize = 16;

/// Parallel lists. The value of a tensor is `[id, storage, offset, elements, bytes of each, device]`.
#[derive(Default, Deserialize)]
pub struct Arguments {
    values: Vec<Value>,
    shapes: Vec<Value>,
    types: Vec<String>,
    #[serde(default)]
    strides: Vec<Value>,
}

pub fn elements(shape: &[u64]) -> f64 {
    shape.iter().map(|&size| size as f64).product()
}

fn sizes(list: &Value) -> Option<Vec<u64>> {
    let list = list.as_array().filter(|list| list.len() <= MAX_DIMENSIONS)?;
    let sizes: Vec<u64> = list.iter().map(Value::as_u64).collect::<Option<_>>()?;
    (sizes.iter().map(|&size| size.max(1) as f64).product::<f64>() <= MAX_ELEMENTS).then_some(sizes)
}

impl Arguments {
    pub fn new(values: Vec<Value>, shapes: Vec<Value>, types: Vec<String>) -> Arguments {
        Arguments { values, shapes, types, strides: Vec::new() }
    }

    pub fn value(&self, index: usize) -> &Value {
        self.values.get(index).unwrap_or(&Value::Null)
    }

    /// Of a tensor with at least one dimension.
    pub fn shape(&self, index: usize) -> Option<Vec<u64>> {
        sizes(self.shapes.get(index)?).filter(|shape| !shape.is_empty())
    }

    /// Of a list of tensors.
    pub fn shapes(&self, index: usize) -> Option<Vec<Vec<u64>>> {
        self.shapes.get(index)?.as_array()?.iter().map(sizes).collect()
    }

    pub fn integers(&self, index: usize) -> Option<Vec<u64>> {
        sizes(self.value(index))
    }

    pub fn is_transposed(&self, index: usize) -> bool {
        self.strides.get(index).and_then(|strides| strides.as_array()?.last()?.as_u64()).is_some_and(|last| last > 1)
    }

    pub fn precision(&self, index: usize) -> Option<&'static str> {
        let name = self.types.get(index)?;
        [("BFloat16", "bf16"), ("Half", "fp16"), ("Float8", "fp8"), ("Float4", "fp4"), ("(float)", "fp32")]
            .into_iter()
            .find_map(|(word, precision)| name.contains(word).then_some(precision))
    }

    /// Such tensors have no data. Compilers and DTensor run operators on them to learn shapes.
    pub fn are_meta(&self) -> bool {
        self.values.iter().any(|value| value[5] == "meta")
    }

    /// Stands for an address, so a later tensor may have the same.
    pub fn storage(&self, index: usize) -> Option<u64> {
        let value = self.value(index);
        value[1].as_u64().filter(|_| value[5].is_string())
    }

    pub fn storages(&self) -> impl Iterator<Item = u64> {
        (0..self.values.len()).filter_map(|index| self.storage(index))
    }
}

/// One run of an operator.
pub struct Call<'a> {
    pub name: &'a str,
    /// Such as `aten::mm(Tensor self, Tensor mat2) -> Tensor`.
    pub schema: &'a str,
    pub inputs: &'a Arguments,
    pub outputs: &'a Arguments,
}

impl Call<'_> {
    /// The place of the argument that has one of these names. Places differ between operators and versions.
    pub fn position(&self, names: &[&str]) -> Option<usize> {
        let arguments = self.schema.split_once('(')?.1.split(") ->").next()?;
        // What has no type before it is the `*`, or the rest of a default such as `[-1, -1]`.
        let mut declared = arguments.split(", ").filter_map(|argument| argument.split('=').next()?.rsplit_once(' '));
        declared.position(|(_, name)| names.contains(&name))
    }

    pub fn value(&self, names: &[&str]) -> &Value {
        self.position(names).map_or(&Value::Null, |index| self.inputs.value(index))
    }

    pub fn shape(&self, names: &[&str]) -> Option<Vec<u64>> {
        self.inputs.shape(self.position(names)?)
    }
}

//! A block as the products that it computes, and what each product depends on.
//!
//! The backward pass repeats a product once for each operand that needs a gradient. Knowing the operands is what makes
//! the count exact for frozen weights.

use std::ops::BitOr;

use super::rate::{Rate, Side};

/// The values that an operand is made from: a set of the sources below and of the block's earlier products.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wire(u32);

impl Wire {
    /// Raw data, which never needs a gradient.
    pub const DATA: Self = Self(0);
    pub const INPUT: Self = Self(1);
    pub const WEIGHT: Self = Self(2);
    pub const ENCODER_OUTPUT: Self = Self(4);
    /// What the blocks that stand aside have computed.
    pub const ASIDE: Self = Self(8);

    pub fn product(index: usize) -> Self {
        Self(16 << index)
    }

    pub fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::DATA }
    }

    pub fn touches(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for Wire {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Category {
    /// Against a weight matrix.
    Linear,
    /// Queries with keys, and scores with values.
    Attention,
    /// Convolutions and recurrences.
    Other,
}

/// What a matrix is to PEFT.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Linear,
    /// The model's output layer, which `all-linear` leaves out.
    Output,
    /// A table that is looked up, not multiplied.
    Embedding,
    /// A bare parameter, as routers and stacked experts are. It lists the modules that it has replaced, where PEFT
    /// still accepts their names.
    Parameter(&'static [&'static str]),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    /// The module's name within the block.
    pub name: String,
    pub inputs: u64,
    pub outputs: u64,
    pub bias: bool,
    pub role: Role,
    /// Shares its weights with another matrix, which has the parameters.
    pub tied: bool,
    pub copies: u64,
    /// How many of the copies a token goes through.
    pub active: u64,
}

impl Matrix {
    pub fn new(name: &str, inputs: u64, outputs: u64, bias: bool) -> Self {
        Self { name: name.to_owned(), inputs, outputs, bias, role: Role::Linear, tied: false, copies: 1, active: 1 }
    }

    pub fn embedding(name: &str, entries: u64, width: u64) -> Self {
        Self { role: Role::Embedding, ..Self::new(name, entries, width, false) }
    }

    pub fn weights(&self) -> u128 {
        u128::from(self.inputs) * u128::from(self.outputs)
    }

    pub fn parameters_of_one(&self) -> u128 {
        self.weights() * u128::from(!self.tied) + u128::from(self.outputs) * u128::from(self.bias)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Product {
    pub category: Category,
    /// Forward FLOPs each time it runs.
    pub flops: u128,
    pub rate: Rate,
    pub operands: [Wire; 2],
    pub matrix: Option<Matrix>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    /// The row of the breakdown that it goes into.
    pub label: String,
    pub side: Side,
    /// Embeddings and heads belong to no layer.
    pub layer: Option<u64>,
    /// What precedes the names of its modules, as in `model.layers.3.`.
    pub path: String,
    /// Reads the same input as the block before it.
    pub parallel: bool,
    /// Leaves the residual stream alone; later blocks read its result as [`Wire::ASIDE`].
    pub aside: bool,
    /// No gradient reaches it, as when its result only chooses keys, or is thrown away.
    pub forward_only: bool,
    pub products: Vec<Product>,
    /// Parameters outside its matrices: norms, filters, position tables.
    pub other_parameters: u128,
    /// Elements of a token's keys and values, which ring attention passes from rank to rank.
    pub kv_width: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Parameters {
    pub total: u128,
    /// Without the experts that a token is not routed to.
    pub active: u128,
}

impl Block {
    pub fn new(label: impl Into<String>, side: Side) -> Self {
        Self {
            label: label.into(),
            side,
            layer: None,
            path: String::new(),
            parallel: false,
            aside: false,
            forward_only: false,
            products: Vec::new(),
            other_parameters: 0,
            kv_width: 0,
        }
    }

    /// A block of one matrix.
    pub fn of(label: &str, side: Side, matrix: Matrix) -> Self {
        let mut block = Self::new(label, side);
        block.project(Wire::INPUT, matrix);
        block
    }

    /// Multiplies each token of `from` by a matrix.
    pub fn project(&mut self, from: Wire, matrix: Matrix) -> Wire {
        self.project_at(Rate::Tokens(self.side), from, matrix)
    }

    pub fn project_at(&mut self, rate: Rate, from: Wire, matrix: Matrix) -> Wire {
        let flops = 2 * matrix.weights() * u128::from(matrix.active) * u128::from(matrix.role != Role::Embedding);
        let operands = [from, Wire::WEIGHT];
        self.push(Product { category: Category::Linear, flops, rate, operands, matrix: Some(matrix) })
    }

    /// Any product that is not against a matrix.
    pub fn multiply(&mut self, category: Category, rate: Rate, flops: u128, operands: [Wire; 2]) -> Wire {
        self.push(Product { category, flops, rate, operands, matrix: None })
    }

    /// A causal filter over each channel of `from`.
    pub fn filter(&mut self, from: Wire, channels: u64, length: u64) -> Wire {
        let taps = u128::from(channels) * u128::from(length);
        self.other_parameters += taps;
        self.multiply(Category::Other, Rate::Tokens(self.side), 2 * taps, [from, Wire::WEIGHT])
    }

    /// A convolution across channels, with `weights` multiply-adds each time it runs.
    pub fn convolve(&mut self, rate: Rate, from: Wire, weights: u128) -> Wire {
        self.other_parameters += weights;
        self.multiply(Category::Other, rate, 2 * weights, [from, Wire::WEIGHT])
    }

    fn push(&mut self, product: Product) -> Wire {
        self.products.push(product);
        Wire::product(self.products.len() - 1)
    }

    pub fn labelled(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    pub fn holding(mut self, parameters: impl Into<u128>) -> Self {
        self.other_parameters += parameters.into();
        self
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.products.iter().filter_map(|product| product.matrix.as_ref())
    }

    pub fn parameters(&self) -> Parameters {
        let sum = |copies: fn(&Matrix) -> u64| -> u128 {
            self.matrices().map(|matrix| matrix.parameters_of_one() * u128::from(copies(matrix))).sum()
        };
        Parameters {
            total: self.other_parameters + sum(|matrix| matrix.copies),
            active: self.other_parameters + sum(|matrix| matrix.active),
        }
    }
}

//! MLPs, and mixtures of them.

use crate::model::graph::{Block, Matrix, Wire};
use crate::model::rate::Side;

/// The names of an MLP's matrices, which also say whether it is gated.
#[derive(Clone, Copy)]
pub enum MlpNames {
    Plain(&'static str, &'static str),
    Gated(&'static str, &'static str, &'static str),
    /// Gate and up projection are one matrix.
    Fused(&'static str, &'static str),
}

impl MlpNames {
    pub const LLAMA: Self = Self::Gated("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj");
}

#[derive(Clone, Copy)]
pub struct Mlp {
    pub hidden: u64,
    pub width: u64,
    pub bias: bool,
    pub names: MlpNames,
}

impl Mlp {
    pub fn block(&self, side: Side) -> Block {
        let mut block = Block::new("MLP", side);
        self.add_to(&mut block, Wire::INPUT, |matrix| matrix);
        block
    }

    fn add_to(&self, block: &mut Block, from: Wire, adjust: impl Fn(Matrix) -> Matrix) -> Wire {
        let mut widen = |name, width| block.project(from, adjust(Matrix::new(name, self.hidden, width, self.bias)));
        let (inner, down) = match self.names {
            MlpNames::Plain(up, down) => (widen(up, self.width), down),
            MlpNames::Gated(gate, up, down) => (widen(gate, self.width) | widen(up, self.width), down),
            MlpNames::Fused(gate_up, down) => (widen(gate_up, 2 * self.width), down),
        };
        block.project(inner, adjust(Matrix::new(down, self.width, self.hidden, self.bias)))
    }
}

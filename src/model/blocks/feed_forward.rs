//! MLPs, and mixtures of them.

use crate::model::graph::{Block, Matrix, Role, Wire};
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

#[derive(Clone, Copy)]
pub struct ExpertNames {
    pub router: &'static str,
    pub router_role: Role,
    pub experts: MlpNames,
    /// The modules of each expert that its widening and its narrowing matrix have replaced.
    pub formerly: [&'static [&'static str]; 2],
}

impl ExpertNames {
    pub const STACKED: Self = Self {
        router: "mlp.gate",
        router_role: Role::Parameter(&[]),
        experts: MlpNames::Fused("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
        formerly: [&[], &[]],
    };
    pub const QWEN: Self = Self {
        router_role: Role::Parameter(&["gate"]),
        formerly: [&["gate_proj", "up_proj"], &["down_proj"]],
        ..Self::STACKED
    };
    pub const MIXTRAL: Self = Self { formerly: [&["w1", "w3"], &["w2"]], ..Self::QWEN };
}

/// A router and the experts that it chooses among.
pub struct Experts {
    pub hidden: u64,
    pub width: u64,
    pub experts: u64,
    pub active: u64,
    pub bias: bool,
    pub router_bias: bool,
    /// The experts work in a narrower space, between two projections of these names.
    pub latent: Option<(u64, [&'static str; 2])>,
    pub names: ExpertNames,
}

impl Experts {
    pub fn block(&self) -> Block {
        let mut block = Block::new(format!("experts, {} of {}", self.active, self.experts), Side::Input);
        let router = Matrix::new(self.names.router, self.hidden, self.experts, self.router_bias);
        block.project(Wire::INPUT, Matrix { role: self.names.router_role, ..router });
        let (space, input) = match self.latent {
            Some((space, [into, _])) => {
                (space, block.project(Wire::INPUT, Matrix::new(into, self.hidden, space, false)))
            }
            None => (self.hidden, Wire::INPUT),
        };
        let expert = Mlp { hidden: space, width: self.width, bias: self.bias, names: self.names.experts };
        let output = expert.add_to(&mut block, input, |matrix| {
            let formerly = self.names.formerly[usize::from(matrix.name.ends_with("down_proj"))];
            Matrix { role: Role::Parameter(formerly), copies: self.experts, active: self.active, ..matrix }
        });
        if let Some((space, [_, out_of])) = self.latent {
            block.project(output, Matrix::new(out_of, space, self.hidden, false));
        }
        block
    }
}

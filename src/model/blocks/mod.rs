//! The kinds of block that models are made of. Each knows its dimensions, and nothing of configs.

mod attention;
mod feed_forward;
mod recurrent;

pub use attention::{Attention, AttentionNames, Gate, Keys, LatentAttention, Qkv, attend};
pub use feed_forward::{ExpertNames, Experts, Mlp, MlpNames};
pub use recurrent::{DeltaNames, DeltaNet, Hyena, Lightning, Mamba, Mamba2};

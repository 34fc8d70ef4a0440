//! The kinds of block that models are made of. Each knows its dimensions, and nothing of configs.

mod attention;
mod feed_forward;

pub use attention::{Attention, AttentionNames, Keys, Qkv};
pub use feed_forward::{Mlp, MlpNames};

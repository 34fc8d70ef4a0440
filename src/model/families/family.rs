//! What sets one family apart from another, and how a model is put together from that.

use std::ops::Deref;

use super::heads::{self, Head};
use super::{layers, masks};
use crate::model::blocks::{AttentionNames, ExpertNames, MlpNames};
use crate::model::config::{Config, KeyAliases};
use crate::model::error::Result;
use crate::model::graph::{Block, Matrix};
use crate::model::rate::{Mask, Side};

/// Something that is decided layer by layer.
pub type LayerRule<T> = fn(&Reading, u64) -> Result<T>;

#[derive(Clone, Copy)]
pub enum Switch {
    Off,
    On,
    /// As this key of the config says.
    Key(&'static str),
}

/// Norms on queries and keys.
#[derive(Clone, Copy)]
pub enum QkNorm {
    /// One scale, shared by the heads.
    Shared(Switch),
    EachHead(Switch),
}

/// What a model takes in.
#[derive(Clone, Copy, PartialEq)]
pub enum Input {
    Text,
    /// The patches of an image, and so many tokens beside them.
    Image(u64),
    /// Always of one length.
    Spectrogram,
    Waveform,
}

/// Where transformers keeps the modules, so that LoRA's targets can be matched.
#[derive(Clone, Copy)]
pub struct Paths {
    /// The attribute of a model with a head that holds the model without one.
    pub root: &'static str,
    pub embedding: &'static str,
    pub layers: &'static str,
}

#[derive(Clone, Copy)]
pub struct Family {
    pub model_type: &'static str,
    /// These three make up the family's [`KeyAliases`].
    pub spellings: &'static [(&'static str, &'static str)],
    pub defaults: &'static str,
    pub ignores: &'static [&'static str],
    /// Switches that change the count in a way that is not modelled.
    pub refuses: &'static [&'static str],
    /// The same for what is more than a switch.
    pub check: fn(&Config) -> Result<()>,

    pub input: Input,
    /// The key that has the width of the layers.
    pub width: &'static str,
    /// What the family computes beyond the count.
    pub uncounted: fn(&Config) -> Option<&'static str>,
    /// Everything but the head.
    pub body: fn(&Reading) -> Result<Vec<Block>>,
    pub depth: fn(&Config) -> Result<u64>,
    pub layer: LayerRule<Vec<Block>>,
    pub mixer: LayerRule<Block>,
    pub mask: LayerRule<Mask>,
    /// Whether a layer has experts in place of its MLP.
    pub sparse: LayerRule<bool>,
    pub shared_experts: fn(&Reading) -> Result<Option<Block>>,
    /// The first is the head that the family is pre-trained with.
    pub heads: &'static [Head],
    /// Attention and MLP read the same input.
    pub parallel: Switch,
    /// The MLP is this many times as wide as the model where the config does not say.
    pub expansion: Option<u64>,

    pub qkv_bias: Switch,
    pub out_bias: Switch,
    pub mlp_bias: Switch,
    pub head_bias: Switch,
    pub tied: bool,
    pub norm_scale: Switch,
    pub norm_bias: Switch,
    /// Norms in each layer, and outside the layers.
    pub norms: (u64, u64),
    pub qk_norm: QkNorm,
    /// A learned position table has this many rows more than there are positions.
    pub position_table: Option<u64>,

    pub paths: Paths,
    pub attention: AttentionNames,
    pub mlp: MlpNames,
    pub experts: ExpertNames,
    /// The name of the class without a head, where it does not follow from the model type.
    pub bare_class: Option<&'static str>,
}

impl Family {
    /// A causal pre-norm decoder with grouped-query attention, a gated MLP and no biases.
    pub const DECODER: Self = Self {
        model_type: "",
        spellings: &[],
        defaults: "",
        ignores: &[],
        refuses: &["per_layer_config"],
        check: |_| Ok(()),
        input: Input::Text,
        width: "hidden_size",
        uncounted: |_| None,
        body: |reading| Ok([vec![reading.embedding(reading.hidden)?], reading.stack()?].concat()),
        depth: |config| config.layers("num_hidden_layers"),
        layer: layers::standard,
        mixer: layers::attention,
        mask: masks::causal,
        sparse: |_, _| Ok(false),
        shared_experts: |_| Ok(None),
        heads: heads::DECODER,
        parallel: Switch::Off,
        expansion: None,
        qkv_bias: Switch::Off,
        out_bias: Switch::Off,
        mlp_bias: Switch::Off,
        head_bias: Switch::Off,
        tied: false,
        norm_scale: Switch::On,
        norm_bias: Switch::Off,
        norms: (2, 1),
        qk_norm: QkNorm::Shared(Switch::Off),
        position_table: None,
        paths: Paths { root: "model", embedding: "embed_tokens", layers: "layers" },
        attention: AttentionNames::LLAMA,
        mlp: MlpNames::LLAMA,
        experts: ExpertNames::STACKED,
        bare_class: None,
    };

    pub fn aliases(&self) -> KeyAliases {
        KeyAliases { spellings: self.spellings, defaults: self.defaults, ignores: self.ignores }
    }
}

/// A config while it is being read as one of a family.
pub struct Reading<'a> {
    pub family: &'a Family,
    pub config: &'a Config<'a>,
    pub hidden: u64,
    pub depth: u64,
    pub head: &'a Head,
    /// What precedes the names of the modules outside the head.
    pub root: String,
    pub tied: bool,
    /// Height and width of the images, where they are not those of the config.
    pub image_size: Option<[u64; 2]>,
}

impl<'a> Deref for Reading<'a> {
    type Target = Config<'a>;

    fn deref(&self) -> &Self::Target {
        self.config
    }
}

impl<'a> Reading<'a> {
    /// Of a model without a head, whose modules lie under `root`.
    pub fn new(family: &'a Family, config: &'a Config<'a>, root: &str) -> Result<Self> {
        if let Some(key) = family.refuses.iter().find(|key| config.is_on(key)) {
            return Err(config.unsupported(key));
        }
        (family.check)(config)?;
        Ok(Self {
            family,
            config,
            hidden: config.size(family.width)?,
            depth: (family.depth)(config)?,
            head: &heads::NO_HEAD,
            root: if root.is_empty() { String::new() } else { format!("{root}.") },
            tied: family.tied,
            image_size: None,
        })
    }

    pub fn switch(&self, switch: Switch) -> Result<bool> {
        match switch {
            Switch::Off => Ok(false),
            Switch::On => Ok(true),
            Switch::Key(key) => self.flag(key),
        }
    }

    /// The parameters of a norm over `width` elements.
    pub fn norm(&self, width: u64) -> Result<u64> {
        let (scale, bias) = (self.switch(self.family.norm_scale)?, self.switch(self.family.norm_bias)?);
        Ok(width * (u64::from(scale) + u64::from(scale && bias)))
    }

    /// A block of one matrix outside the layers.
    pub fn outer(&self, label: &str, matrix: Matrix) -> Block {
        Block { path: self.root.clone(), ..Block::of(label, Side::Input, matrix) }
    }

    /// The token table, which also stands for the other tables and for the norms outside the layers.
    pub fn embedding(&self, width: u64) -> Result<Block> {
        let table = Matrix::embedding(self.family.paths.embedding, self.length("vocab_size")?, width);
        let positions = match self.family.position_table {
            Some(extra) => self.length("max_position_embeddings")? + extra,
            None => 0,
        };
        let rows = positions + self.count("type_vocab_size")?;
        Ok(self.outer("embedding", table).holding(rows * width + self.family.norms.1 * self.norm(width)?))
    }

    /// A token table of this width, the matrix of this name that widens it where need be, and the layers.
    pub fn widened(&self, narrow: u64, name: &str, bias: bool) -> Result<Vec<Block>> {
        let widen = self.outer("projection", Matrix::new(name, narrow, self.hidden, bias));
        let before = [self.embedding(narrow)?].into_iter().chain((narrow != self.hidden).then_some(widen));
        Ok(before.chain(self.stack()?).collect())
    }

    pub fn stack(&self) -> Result<Vec<Block>> {
        self.stack_of(self.family.paths.layers, self.depth, self.family.layer)
    }

    pub fn stack_of(&self, name: &str, depth: u64, layer: LayerRule<Vec<Block>>) -> Result<Vec<Block>> {
        let norms = self.family.norms.0 * self.norm(self.hidden)?;
        let mut stack = Vec::new();
        for index in 0..depth {
            let path = format!("{}{name}.{index}.", self.root);
            for (place, block) in layer(self, index)?.into_iter().enumerate() {
                let block = Block { layer: Some(index), path: path.clone(), ..block };
                stack.push(block.holding(if place == 0 { norms } else { 0 }));
            }
        }
        Ok(stack)
    }
}

/// Declares families as differences from others, and lists them as `ALL`.
macro_rules! families {
    ($(
        $(#[$note:meta])*
        $name:ident = $model_type:literal like $base:path { $($field:ident: $value:expr),* $(,)? }
    )*) => {
        $($(#[$note])* pub const $name: Family = Family { model_type: $model_type, $($field: $value,)* ..$base };)*
        pub const ALL: &[Family] = &[$($name),*];
    };
}
pub(super) use families;

//! What follows the last layer, as `architectures` selects it.

use super::family::{Family, Reading, Switch};
use crate::model::config::Config;
use crate::model::error::{ModelError, Result, shown};
use crate::model::graph::{Block, Matrix, Role, Wire};
use crate::model::rate::{Rate, Side};
use Width::{Embedding, Fixed, Hidden, Labels, Vocabulary};

#[derive(Clone, Copy)]
pub enum Width {
    Hidden,
    /// Of the token table, which a few families keep narrower than the layers.
    Embedding,
    Vocabulary,
    Labels,
    Fixed(u64),
    Key(&'static str),
    Of(fn(&Reading) -> Result<u64>),
}

/// One matrix of a head.
#[derive(Clone, Copy)]
pub struct Step {
    name: &'static str,
    inputs: Width,
    outputs: Width,
    /// The family's `head_bias` decides where this is `None`.
    bias: Option<Switch>,
    /// Applied to one token of each sequence.
    pooled: bool,
    normed: bool,
    /// The output layer, which may share the token table's weights.
    is_output: bool,
}

pub const fn step(name: &'static str, inputs: Width, outputs: Width) -> Step {
    Step { name, inputs, outputs, bias: Some(Switch::On), pooled: false, normed: false, is_output: false }
}

pub const fn to_vocabulary(name: &'static str) -> Step {
    Step { bias: None, is_output: true, ..step(name, Embedding, Vocabulary) }
}

/// The dense layer and norm in front of a masked-language head.
pub const fn transform(name: &'static str) -> Step {
    Step { normed: true, ..step(name, Hidden, Embedding) }
}

impl Step {
    pub const fn pooled(self) -> Self {
        Self { pooled: true, ..self }
    }

    pub const fn between(self, inputs: Width, outputs: Width) -> Self {
        Self { inputs, outputs, ..self }
    }

    pub const fn bias(self, bias: Switch) -> Self {
        Self { bias: Some(bias), ..self }
    }
}

pub struct Head {
    /// How the names of the classes with this head end.
    pub classes: &'static [&'static str],
    pub steps: &'static [Step],
    /// An encoder-decoder's class that leaves the decoder out.
    pub encoder_only: bool,
    pub decoder_only: bool,
}

pub const fn head(classes: &'static [&'static str], steps: &'static [Step]) -> Head {
    Head { classes, steps, encoder_only: false, decoder_only: false }
}

pub const CAUSAL: &[&str] = &["ForCausalLM", "LMHeadModel", "ForConditionalGeneration"];
pub const MASKED: &[&str] = &["ForMaskedLM", "ForCausalLM", "LMHeadModel"];
pub const SEQUENCE: &[&str] = &["ForSequenceClassification"];
pub const TOKEN: &[&str] = &["ForTokenClassification"];
pub const ANSWER: &[&str] = &["ForQuestionAnswering"];
/// Stands for the family's own class without a head, such as `LlamaModel`.
pub const BARE: &[&str] = &[];

/// Endings that transformers gives its classes. One that a family does not list is refused, not taken for a subclass.
const STANDARD: &[&str] = &[
    "ForCausalLM",
    "ForMaskedLM",
    "ForPreTraining",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
    "ForNextSentencePrediction",
    "ForMaskedImageModeling",
    "ForProteinFolding",
    "DoubleHeadsModel",
    "ForXVector",
    "ForAudioFrameClassification",
    "Backbone",
];

pub const NO_HEAD: Head = head(BARE, &[]);
pub const TAGGER: Head = head(TOKEN, &[step("classifier", Hidden, Labels)]);
pub const SPANS: Head = head(ANSWER, &[step("qa_outputs", Hidden, Labels)]);
pub const LANGUAGE: Head = head(CAUSAL, &[to_vocabulary("lm_head")]);
/// Decoders score every position, and only then pick the last.
pub const SCORE: Head = head(SEQUENCE, &[step("score", Embedding, Labels).bias(Switch::Off)]);
const DECODER_SPANS: Head = head(ANSWER, &[step("qa_outputs", Embedding, Fixed(2))]);
pub const DECODER: &[Head] = &[LANGUAGE, SCORE, head(TOKEN, &[step("score", Hidden, Labels)]), DECODER_SPANS, NO_HEAD];
pub const GPT: &[Head] = &[LANGUAGE, SCORE, TAGGER, DECODER_SPANS, NO_HEAD];

/// The head that `architectures` names, else the family's first; and a note where the name told nothing.
pub fn choose(family: &Family, outer: &Config, model_type: &str) -> Result<(&'static Head, Option<String>)> {
    let first = &family.heads[0];
    let Some(class) = outer.list("architectures")?.and_then(<[_]>::first) else { return Ok((first, None)) };
    let class = class.as_str().ok_or_else(|| outer.invalid("architectures", "a list of class names"))?;
    let is_bare = [family.model_type, model_type, family.model_type.trim_end_matches("_text")]
        .iter()
        .any(|name| letters(class).ends_with(&format!("{}model", letters(name))))
        || family.bare_class.is_some_and(|bare| class.ends_with(bare));
    let fits = |head: &&Head| if is_bare { head.classes.is_empty() } else { ends_with_any(class, head.classes) };
    match family.heads.iter().find(fits) {
        Some(head) => Ok((head, None)),
        None if is_bare || ends_with_any(class, STANDARD) => Err(ModelError::unsupported("architectures", class)),
        None => Ok((first, Some(format!("the unknown class {} has the family's pre-training head", shown(class))))),
    }
}

fn ends_with_any(class: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| class.ends_with(ending))
}

pub fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

pub fn block(reading: &Reading, outer: &Config, side: Side) -> Result<Block> {
    let width = |width| match width {
        Hidden => Ok(reading.hidden),
        Embedding => reading.size_or("embedding_size", reading.hidden),
        Vocabulary => reading.length("vocab_size"),
        Labels => labels(outer),
        Fixed(width) => Ok(width),
        Width::Key(key) => reading.size_or(key, reading.hidden),
        Width::Of(width) => width(reading),
    };
    let mut block = Block::new("head", side);
    let mut wire = Wire::INPUT;
    for step in reading.head.steps {
        let bias = reading.switch(step.bias.unwrap_or(reading.family.head_bias))?;
        let mut matrix = Matrix::new(step.name, width(step.inputs)?, width(step.outputs)?, bias);
        if step.is_output {
            (matrix.role, matrix.tied) = (Role::Output, reading.tied);
        }
        let norm = if step.normed { reading.norm(matrix.outputs)? } else { 0 };
        wire = block.project_at(if step.pooled { Rate::Sequences } else { Rate::Tokens(side) }, wire, matrix);
        block = block.holding(norm);
    }
    Ok(block)
}

fn labels(config: &Config) -> Result<u64> {
    let named = config.get("id2label").and_then(|names| names.as_object()).map(|names| names.keys().len() as u64);
    config.size_or("num_labels", named.unwrap_or(2))
}

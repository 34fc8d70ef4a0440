//! A rank's work as calls of models: what is called, what the calls were fed, and what a recording of them showed.
//!
//! A *kind* of call is one model, called in one way: with gradients or without, and with inputs of about one size.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::limits::{self, check_label, check_range};
use super::{Fault, Rejection, Workload};
use crate::json::Text;
use crate::model::Mode;

/// One kind of call, as a hello describes it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallKind {
    /// For people: the module's class.
    pub name: String,
    /// It calls the model that is being trained, so the daemon's `--model` stands in where `model` is left out.
    pub main: bool,
    pub model: Option<Text>,
    pub lora: Option<Text>,
    pub mode: Mode,
    /// Its tokens attend to a cache, and `length_squares` counts the pairs of a token and a key.
    pub cached: bool,
    /// It is compiled, or has modules named like attention, so a recording without attention may have missed some.
    pub may_attend: bool,
    /// What the daemon answered to recordings of it.
    pub recorded: Vec<Recorded>,
    /// Why it has no recording. While it has neither that nor a reason, one is on its way.
    pub unrecorded: Option<String>,
}

/// What calls were fed: running totals in a report, or the amounts of one call in a recording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallCounts {
    pub calls: f64,
    pub samples: f64,
    pub tokens: f64,
    pub slots: f64,
    pub length_squares: f64,
    pub decoder_tokens: f64,
    pub decoder_slots: f64,
    /// The numbers in an input that is not tokens, such as pixels or a spectrogram.
    pub elements: f64,
}

/// The message `recording`: operators for the daemon to count. It is answered, and changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recording {
    /// Comes back in the answer.
    pub id: u64,
    /// In the order of their markers in `operators`.
    pub calls: Vec<RecordedCall>,
    /// The shapes of each kind's weight matrices, by which work that the recording missed is noticed.
    #[serde(default)]
    pub matrices: BTreeMap<String, Vec<Vec<u64>>>,
    /// What PyTorch's execution trace observer wrote, gzipped and in base64.
    pub operators: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecordedCall {
    pub kind: String,
    pub fed: CallCounts,
    /// The length that its tokens attend to, with any cache.
    #[serde(default)]
    pub keys: f64,
}

/// The answer to a recording, by kind of call. A kind is in one of the two maps.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Counted {
    pub id: u64,
    pub recorded: BTreeMap<String, Recorded>,
    pub unrecorded: BTreeMap<String, String>,
    /// The format in which most FLOPs were done.
    pub precision: Option<&'static str>,
}

/// What one recording showed of one kind of call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Recorded {
    /// What the recorded calls were fed together.
    pub fed: CallCounts,
    pub rates: BTreeMap<Unit, UnitCost>,
    /// The share of the FLOPs whose shapes matched no input, so that their unit is a guess.
    pub guessed: f64,
    /// Whether it showed attention of any shape, fused or written out.
    pub has_attention: bool,
    /// Attention operators for which there is no formula.
    pub unknown: Vec<String>,
}

/// What an operator's work grows with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Call,
    Sample,
    /// A token, where the operator also works on padding.
    Slot,
    /// A token, where it does not.
    Token,
    DecoderSlot,
    Element,
    /// A token and a key.
    Pair,
    DecoderPair,
    /// A decoder's token and an input token.
    CrossPair,
    ElementPair,
}

/// This rank's own FLOPs for one unit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UnitCost {
    /// With attention over the whole square.
    pub flops: f64,
    /// Without what causal kernels skip.
    pub visible: f64,
    pub recomputed: f64,
}

impl CallCounts {
    pub fn named(&self) -> [(&'static str, f64); 8] {
        [
            ("calls", self.calls),
            ("samples", self.samples),
            ("tokens", self.tokens),
            ("slots", self.slots),
            ("length_squares", self.length_squares),
            ("decoder_tokens", self.decoder_tokens),
            ("decoder_slots", self.decoder_slots),
            ("elements", self.elements),
        ]
    }

    /// These counts with `weight` times the `other` ones added.
    pub fn plus(&self, other: &CallCounts, weight: f64) -> CallCounts {
        let (own, other) = (self.named(), other.named());
        let [calls, samples, tokens, slots, length_squares, decoder_tokens, decoder_slots, elements] =
            std::array::from_fn(|at| own[at].1 + weight * other[at].1);
        CallCounts { calls, samples, tokens, slots, length_squares, decoder_tokens, decoder_slots, elements }
    }

    pub(super) fn check(&self, kind: &str) -> Result<(), Rejection> {
        check_label("calls", kind)?;
        let check = |(field, total)| check_range(format_args!("calls.{kind}.{field}"), total, 0.0..=limits::TOTAL);
        self.named().into_iter().try_for_each(check)
    }
}

impl CallKind {
    pub fn workload(&self) -> Workload {
        Workload { model: self.model.clone(), lora: self.lora.clone(), mode: self.mode, ..Workload::default() }
    }

    pub(super) fn check(&self, kind: &str) -> Result<(), Rejection> {
        check_label("calls", kind)?;
        self.workload().check(&format!("calls.{kind}."))?;
        check_count("recorded", self.recorded.len(), limits::RECORDINGS_OF_A_KIND)?;
        let mut texts: Vec<_> = [&self.name].into_iter().chain(&self.unrecorded).collect();
        for recorded in &self.recorded {
            recorded.fed.check(kind)?;
            check_count("unknown", recorded.unknown.len(), limits::UNKNOWN_OPERATORS)?;
            texts.extend(&recorded.unknown);
            let mut rates = recorded.rates.values().flat_map(|cost| [cost.flops, cost.visible, cost.recomputed]);
            rates.try_for_each(|rate| check_range(format_args!("calls.{kind}.recorded"), rate, 0.0..=limits::TOTAL))?;
        }
        texts.iter().try_for_each(|text| check_label(&format!("calls.{kind}"), text))
    }
}

impl Recording {
    pub(super) fn check(&self) -> Result<(), Rejection> {
        check_count("calls", self.calls.len(), limits::RECORDED_CALLS)?;
        check_count("matrices", self.matrices.len(), limits::KINDS_OF_CALL)?;
        self.calls.iter().try_for_each(|call| {
            check_range("keys", call.keys, 0.0..=limits::TOTAL)?;
            call.fed.check(&call.kind)
        })
    }
}

pub(super) fn check_count(field: &str, count: usize, most: usize) -> Result<(), Rejection> {
    if count > most {
        return Err(Fault::Limit.because(format!("`{field}` may have at most {most} entries")));
    }
    Ok(())
}

//! `hello`: who a rank is, and what its work costs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::calls::check_count;
use super::limits::{self, check_label, check_range};
use super::{CallKind, Fault, Rejection, VERSION};
use crate::json::Text;
use crate::model::{Mode, Recompute};

const MAX_SIZE: u32 = 1 << 24;
const MAX_LENGTH: f64 = 1e10;

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub v: u64,
    pub run: String,
    #[serde(default)]
    pub rank: u32,
    #[serde(default = "one")]
    pub world_size: u32,
    pub attempt: Option<String>,
    #[serde(default)]
    pub first_step: u64,
    #[serde(default = "default_log_every")]
    pub log_every: u64,
    #[serde(default = "one")]
    pub warmup_steps: u64,
    pub model: Option<Text>,
    pub flops_per_token: Option<f64>,
    #[serde(default)]
    pub flops_source: FlopsSource,
    pub seq_len: Option<f64>,
    pub decoder_seq_len: Option<f64>,
    #[serde(default)]
    pub mode: Mode,
    #[serde(default = "default_precision")]
    pub precision: String,
    /// The sender named no precision.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub precision_assumed: bool,
    pub lora: Option<Text>,
    #[serde(default)]
    pub recompute: Recompute,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parts: BTreeMap<String, Workload>,
    /// Given by a rank that counts the calls of its models, which are then priced in place of its tokens.
    pub calls: Option<BTreeMap<String, CallKind>>,
    #[serde(default)]
    pub parallel: Parallel,
    #[serde(default)]
    pub token_scope: TokenScope,
    #[serde(default)]
    pub device: Device,
    #[serde(default)]
    pub replies: bool,
    /// Asks which types of message the daemon accepts. It concerns one connection, so no journal keeps it.
    #[serde(default, skip_serializing)]
    pub capabilities: bool,
    /// The client traces steps when it is asked to. Like `capabilities`, no journal keeps it.
    #[serde(default, skip_serializing)]
    pub traces: bool,
    /// The trainer's group in W&B.
    pub group: Option<String>,
    /// No real job stands behind these reports.
    #[serde(default)]
    pub simulated: bool,
}

/// One model on the rank's devices: the main one, or a further part.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    pub model: Option<Text>,
    pub flops_per_token: Option<f64>,
    pub seq_len: Option<f64>,
    pub decoder_seq_len: Option<f64>,
    #[serde(default)]
    pub mode: Mode,
    pub lora: Option<Text>,
}

/// How the sender came by its `flops_per_token`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FlopsSource {
    #[default]
    Declared,
    Measured,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Parallel {
    pub tp: u32,
    pub pp: u32,
    pub cp: u32,
    pub ep: u32,
    pub stage: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenScope {
    /// The whole batches that this rank works on, before any split.
    #[default]
    Replica,
    /// This rank's slice after the context split.
    Shard,
    /// The global batch.
    Job,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub index: Option<u32>,
    pub count: u32,
    pub peak_tflops: Option<f64>,
}

fn one<T: From<u8>>() -> T {
    T::from(1)
}

fn default_log_every() -> u64 {
    10
}

fn default_precision() -> String {
    "bf16".into()
}

impl Default for Parallel {
    fn default() -> Self {
        Parallel { tp: 1, pp: 1, cp: 1, ep: 1, stage: 0 }
    }
}

impl Default for Device {
    fn default() -> Self {
        Device { name: None, uuid: None, index: None, count: 1, peak_tflops: None }
    }
}

impl Hello {
    /// A hello with every default.
    pub fn new(run: &str) -> Hello {
        serde_json::from_value(serde_json::json!({"v": VERSION, "run": run})).expect("only `v` and `run` are required")
    }

    /// The main model's settings, in the form that the further parts have.
    pub fn workload(&self) -> Workload {
        let Hello { flops_per_token, seq_len, decoder_seq_len, mode, .. } = *self;
        Workload { model: self.model.clone(), lora: self.lora.clone(), flops_per_token, seq_len, decoder_seq_len, mode }
    }

    /// A copy without `model`, `lora`, `parts` and `calls`, which can be megabytes.
    pub fn without_models(&self) -> Hello {
        Hello { model: None, lora: None, parts: BTreeMap::new(), calls: None, ..self.clone() }
    }

    /// The part of the reported tokens, and of their FLOPs, that is this rank's own work.
    pub fn share(&self) -> f64 {
        let Parallel { tp, pp, cp, .. } = self.parallel;
        let holders = match self.token_scope {
            TokenScope::Replica => f64::from(tp) * f64::from(pp) * f64::from(cp),
            TokenScope::Shard => f64::from(tp) * f64::from(pp),
            TokenScope::Job => return 1.0 / f64::from(self.world_size),
        };
        (f64::from(self.device.count) / holders).min(1.0)
    }

    /// Checks the ranges and names. A hello that did not come through [`super::parse`] must pass this too.
    pub fn check(&self) -> Result<(), Rejection> {
        check_label("run", &self.run)?;
        check_label("precision", &self.precision)?;
        let Device { name, uuid, count, peak_tflops, .. } = &self.device;
        for (field, label) in
            [("attempt", &self.attempt), ("group", &self.group), ("device.name", name), ("device.uuid", uuid)]
        {
            label.as_ref().map_or(Ok(()), |label| check_label(field, label))?;
        }
        let Parallel { tp, pp, cp, ep, stage } = self.parallel;
        for (field, size) in [
            ("world_size", self.world_size),
            ("parallel.tp", tp),
            ("parallel.pp", pp),
            ("parallel.cp", cp),
            ("parallel.ep", ep),
            ("device.count", *count),
        ] {
            check_range(field, size, 1..=MAX_SIZE)?;
        }
        if self.rank >= self.world_size {
            let message = format!("`rank` is {}, and must be below `world_size`, {}", self.rank, self.world_size);
            return Err(Fault::OutOfRange.because(message));
        }
        check_range("parallel.stage", stage, 0..=pp - 1)?;
        check_range("first_step", self.first_step, 0..=limits::STEP)?;
        check_range("warmup_steps", self.warmup_steps, 0..=limits::STEP)?;
        check_range("log_every", self.log_every, 1..=limits::STEP)?;
        check_range("device.peak_tflops", *peak_tflops, limits::PEAK_TFLOPS)?;
        self.workload().check("")?;
        check_count("calls", self.calls.iter().flatten().count(), limits::KINDS_OF_CALL)?;
        self.calls.iter().flatten().try_for_each(|(kind, described)| described.check(kind))?;
        if self.parts.len() > limits::PARTS {
            return Err(Fault::Limit.because(format!("`parts` may name at most {} models", limits::PARTS)));
        }
        self.parts.iter().try_for_each(|(name, part)| {
            check_label("parts", name)?;
            part.check(&format!("parts.{name}."))
        })
    }
}

impl Workload {
    pub(super) fn check(&self, prefix: &str) -> Result<(), Rejection> {
        check_range(format_args!("{prefix}flops_per_token"), self.flops_per_token, 1e-9..=limits::TOTAL)?;
        check_range(format_args!("{prefix}seq_len"), self.seq_len, 1.0..=MAX_LENGTH)?;
        check_range(format_args!("{prefix}decoder_seq_len"), self.decoder_seq_len, 1.0..=MAX_LENGTH)?;
        if self.model.as_ref().is_some_and(|model| !model.is_object() && !model.is_string()) {
            return Err(Fault::Malformed.because(format!("`{prefix}model` must be a config object or a preset's name")));
        }
        if self.lora.as_ref().is_some_and(|lora| !lora.is_object()) {
            return Err(Fault::Malformed.because(format!("`{prefix}lora` must be an object, as PEFT writes it")));
        }
        Ok(())
    }
}

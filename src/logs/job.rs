//! What a log does not say about its job.

use super::entry::{BatchSize, Pace, Progress};
use super::formats::OwnFormat;
use crate::ledger::Settings;
use crate::model::Recompute;
use crate::model_source;
use crate::peak::Precision;
use crate::protocol::{Device, Hello, Rejection, TokenScope, limits};
use crate::text::shortened;

const MODEL: &str = "--model (or --flops-per-token)";
const DEVICE: &str = "--device (or --peak-tflops)";
const DEVICES: &str = "--devices";
const SEQ_LEN: &str = "--seq-len";
pub const GLOBAL_BATCH_SIZE: &str = "--global-batch-size";
/// Slots that follow from a rate and a time are only this exact.
const SLOTS_ROUNDING: f64 = 0.005;

#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
#[group(id = "job")]
pub struct JobOptions {
    /// The name of the log's run [default: the file's name]
    #[arg(long, value_name = "NAME")]
    pub run: Option<String>,

    /// Tokens in one sequence
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u32).range(1..))]
    pub seq_len: Option<u32>,

    /// Tokens in one sequence of the decoder, for a model that also has an encoder
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u32).range(1..))]
    pub decoder_seq_len: Option<u32>,

    /// Sequences in one optimizer step, over all devices, where the log does not say
    #[arg(long, value_name = "SEQUENCES", value_parser = clap::value_parser!(u32).range(1..))]
    pub global_batch_size: Option<u32>,

    /// Devices of the whole job, over all nodes
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    pub devices: Option<u32>,

    /// The job's kind of device, as `mfud devices` names it
    #[arg(long, value_name = "NAME")]
    pub device: Option<String>,

    /// The format of the job's matrix products, which selects the peak, where the log does not say [default: bf16]
    #[arg(long, value_name = "FORMAT")]
    pub precision: Option<Precision>,

    /// The whole cost of training on one token, in place of --model
    #[arg(long, value_name = "FLOPS", value_parser = parse_flops)]
    pub flops_per_token: Option<f64>,

    /// The job freezes the weights and trains LoRA adapters of this rank
    #[arg(long, value_name = "R", value_parser = clap::value_parser!(u32).range(1..))]
    pub lora_rank: Option<u32>,

    /// The modules that have an adapter, with commas between them, or `all-linear` [default: q_proj,v_proj]
    #[arg(long, value_name = "NAMES", requires = "lora_rank")]
    pub lora_targets: Option<String>,

    /// What the job computes again in its backward pass: none, attention or full; changes HFU only [default: none]
    #[arg(long, value_name = "WHAT", value_parser = parse_recompute)]
    pub recompute: Option<Recompute>,

    /// How to read a log of another trainer: a pattern such as 'iter {step}: * time {step_ms}ms', or a row in TOML
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    pub log_format: Option<OwnFormat>,
}

/// One optimizer step of the whole job.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub seconds: f64,
    pub tokens: f64,
    /// Tokens and padding, where the log shows both.
    pub slots: Option<f64>,
}

impl JobOptions {
    /// A log is one rank that has all of the job's devices, and each of its lines closes a window.
    pub(super) fn hello(&self, default_name: &str) -> Result<Hello, Rejection> {
        let default_name = shortened(if default_name.is_empty() { "log" } else { default_name }, limits::LABEL_BYTES);
        let lora_targets = self.lora_targets.as_deref().unwrap_or(model_source::DEFAULT_LORA_TARGETS);
        let hello = Hello {
            log_every: 1,
            token_scope: TokenScope::Job,
            flops_per_token: self.flops_per_token,
            seq_len: self.seq_len.map(f64::from),
            decoder_seq_len: self.decoder_seq_len.map(f64::from),
            lora: self.lora_rank.map(|rank| model_source::lora(rank.into(), lora_targets)),
            recompute: self.recompute.unwrap_or_default(),
            device: Device { name: self.device.clone(), count: self.devices.unwrap_or(1), ..Device::default() },
            ..Hello::new(self.run.as_ref().unwrap_or(&default_name))
        };
        hello.check().map(|()| hello)
    }

    /// The flags that MFU needs of any log, and that are not given. A daemon may see its devices for itself.
    pub(super) fn missing_for_mfu(&self, settings: &Settings, devices_are_sampled: bool) -> Vec<&'static str> {
        let counted = self.flops_per_token.is_none();
        absent([
            (MODEL, counted && settings.model.is_none()),
            (SEQ_LEN, counted && self.seq_len.is_none()),
            (DEVICES, self.devices.is_none()),
            (DEVICE, self.device.is_none() && settings.peak_tflops.is_none() && !devices_are_sampled),
        ])
    }

    /// The flags without which `line` gives no time or no tokens.
    pub(super) fn missing_for(&self, line: &Progress) -> Vec<&'static str> {
        let needs_tokens =
            self.tokens_per_step(line).is_none() && (self.tokens_per_second(line).is_none() || line.clock.is_none());
        absent([
            (SEQ_LEN, needs_tokens && line.length.is_none() && self.seq_len.is_none()),
            (DEVICES, self.devices.is_none()),
            (GLOBAL_BATCH_SIZE, needs_tokens && line.batch.is_none() && self.global_batch_size.is_none()),
        ])
    }

    /// The step that `line` describes. `tokens` stands in where neither the line nor the flags tell a step's size.
    pub(super) fn step(&self, line: &Progress, tokens: Option<f64>) -> Option<Step> {
        let tokens = self.tokens_per_step(line).or(tokens)?;
        let seconds = match line.pace {
            Pace::StepSeconds(seconds) => seconds,
            Pace::SequencesPerSecond(rate) => self.sequences(line)? / rate,
            _ => tokens / self.tokens_per_second(line)?,
        };
        Some(Step { seconds, tokens, slots: self.slots(line, tokens) })
    }

    pub(super) fn tokens_per_step(&self, line: &Progress) -> Option<f64> {
        match line.batch {
            Some(BatchSize::Tokens(tokens)) => Some(tokens),
            Some(BatchSize::SlotsPerDevice(slots)) => self.size(line).or(Some(slots * f64::from(self.devices?))),
            Some(BatchSize::Sequences(_)) | None => self.size(line),
        }
    }

    fn sequences(&self, line: &Progress) -> Option<f64> {
        match line.batch {
            Some(BatchSize::Sequences(sequences)) => Some(sequences),
            _ => self.global_batch_size.map(f64::from),
        }
    }

    /// A step's sequences times their length.
    fn size(&self, line: &Progress) -> Option<f64> {
        Some(self.sequences(line)? * line.length.or(self.seq_len.map(f64::from))?)
    }

    fn slots(&self, line: &Progress, tokens: f64) -> Option<f64> {
        let rounded = line.slots_per_device? * f64::from(self.devices?);
        let mut exact = [self.size(line), Some(tokens)].into_iter().flatten();
        let slots = exact.find(|exact| (exact / rounded - 1.0).abs() < SLOTS_ROUNDING).unwrap_or(rounded);
        Some(slots).filter(|&slots| slots >= tokens)
    }

    /// The whole job's rate, where the line gives one in tokens.
    pub(super) fn tokens_per_second(&self, line: &Progress) -> Option<f64> {
        match line.pace {
            Pace::TokensPerSecond(rate) => Some(rate),
            Pace::TokensPerSecondPerDevice(rate) => Some(rate * f64::from(self.devices.unwrap_or(1))),
            Pace::StepSeconds(_) | Pace::SequencesPerSecond(_) => None,
        }
    }
}

fn absent<const N: usize>(flags: [(&'static str, bool); N]) -> Vec<&'static str> {
    flags.into_iter().filter_map(|(flag, is_missing)| is_missing.then_some(flag)).collect()
}

/// Asks for `flags`, each once.
pub fn request(flags: &[&str]) -> String {
    let asked = [MODEL, SEQ_LEN, GLOBAL_BATCH_SIZE, DEVICES, DEVICE].into_iter().filter(|flag| flags.contains(flag));
    format!("the log does not tell all that MFU needs: give {}", asked.collect::<Vec<_>>().join(", "))
}

fn parse_flops(text: &str) -> Result<f64, &'static str> {
    let flops = text.parse().ok().filter(|flops| (1.0..=limits::TOTAL).contains(flops));
    flops.ok_or("expected a number of FLOPs, such as 50e9")
}

fn parse_recompute(text: &str) -> Result<Recompute, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "expected none, attention or full")
}

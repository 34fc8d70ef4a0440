//! `mfud flops`.

pub mod choice;
mod display;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::model::{self, Batch, Cost, Counts, Mode, Model, Recompute, Shortcut, StepCount, Tally};
use crate::peak::Precision;
use choice::{ModelFlags, length, size};

/// Count a model's FLOPs per step, and its MFU at a given step time
#[derive(clap::Args)]
pub struct Args {
    /// A config file, a model or adapter folder, a preset, or a Hub id
    #[arg(required_unless_present = "list")]
    model: Option<String>,
    /// List the presets and the families
    #[arg(long, conflicts_with = "model")]
    list: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// `forward` leaves out the backward pass
    #[arg(long, default_value = "train", value_parser = one_of::<Mode>(&["train", "forward"]))]
    mode: Mode,
    /// What the backward pass computes again; changes HFU only
    #[arg(long, default_value = "none", value_parser = one_of::<Recompute>(&["none", "attention", "full"]))]
    recompute: Recompute,
    /// Use a rule of thumb for the step and MFU, and show how far it is from the exact count
    #[arg(long, default_value = "exact", value_parser = ["exact", "6n", "simplified"])]
    formula: String,
    #[command(flatten)]
    batch: BatchFlags,
    #[command(flatten)]
    speed: SpeedFlags,
    #[command(flatten)]
    choice: ModelFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Batch (default: one sequence)")]
struct BatchFlags {
    /// Tokens in a sequence
    #[arg(long, value_name = "S", value_parser = length())]
    seq_len: Option<u64>,
    /// Tokens in the decoder's sequence, for an encoder-decoder [default: --seq-len]
    #[arg(long, value_name = "S", value_parser = length())]
    decoder_seq_len: Option<u64>,
    /// Sequences in one optimizer step, over all devices
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    #[arg(conflicts_with_all = ["micro_batch_size", "grad_accum", "data_parallel"])]
    global_batch_size: Option<u64>,
    /// Sequences in one forward pass of one replica
    #[arg(long, value_name = "N", value_parser = size())]
    micro_batch_size: Option<u64>,
    /// Micro-batches in one optimizer step
    #[arg(long, value_name = "N", value_parser = size())]
    grad_accum: Option<u64>,
    /// Replicas of the model
    #[arg(long, value_name = "N", value_parser = size())]
    data_parallel: Option<u64>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "MFU")]
struct SpeedFlags {
    /// Duration of one optimizer step
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    step_seconds: Option<f64>,
    /// Devices that share the step [default: --data-parallel, else 1]
    #[arg(long, value_name = "N", value_parser = size())]
    devices: Option<u64>,
    /// A name from `mfud devices`, such as h100-sxm
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// Dense peak of one device, in place of that of --device
    #[arg(long, value_name = "TFLOPS", value_parser = crate::protocol::limits::parse_tflops)]
    peak_tflops: Option<f64>,
    /// Selects the device's peak
    #[arg(long, default_value = "bf16")]
    precision: Precision,
    /// A TOML file with devices of your own
    #[arg(long, value_name = "FILE", env = "MFUD_CONFIG")]
    config: Option<PathBuf>,
}

#[derive(Serialize)]
struct Answer<'a> {
    model_type: &'a str,
    mode: Mode,
    seq_len: u64,
    decoder_seq_len: Option<u64>,
    global_batch_size: u64,
    tokens: u128,
    /// Of one step in `mode`, by `formula` where there is one.
    flops: u128,
    flops_per_token: f64,
    #[serde(flatten)]
    speed: Speed,
    formula: Option<Comparison>,
    #[serde(flatten)]
    count: StepCount,
    uncounted: &'a [String],
    assumed: &'a [String],
}

#[derive(Serialize)]
struct Speed {
    devices: u64,
    step_seconds: Option<f64>,
    peak_tflops: Option<f64>,
    tokens_per_second_per_device: Option<f64>,
    flops_per_second_per_device: Option<f64>,
    mfu: Option<f64>,
    mfu_full_attention: Option<f64>,
    hfu: Option<f64>,
}

/// A rule of thumb beside the exact count.
#[derive(Serialize)]
struct Comparison {
    name: Shortcut,
    flops: u128,
    exact_flops: u128,
    exact_mfu: Option<f64>,
    error_ratio: f64,
    error_full_attention_ratio: f64,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let text = match &args.model {
        None => list(args.json)?,
        Some(spec) => {
            let model = args.choice.model(spec)?;
            let answer = answer(&args, &model)?;
            if args.json { serde_json::to_string_pretty(&answer)? } else { display::answer(&answer) }
        }
    };
    println!("{text}");
    Ok(ExitCode::SUCCESS)
}

fn list(json: bool) -> Result<String> {
    let (presets, families) = (model::presets::names(), model::model_types());
    if json {
        return Ok(serde_json::to_string_pretty(&serde_json::json!({"presets": presets, "families": families}))?);
    }
    Ok(format!("Presets\n{}\n\nFamilies (model_type)\n{}", display::columns(&presets), display::columns(&families)))
}

fn answer<'a>(args: &Args, model: &'a Model) -> Result<Answer<'a>> {
    let lora = model.lora(args.choice.lora().as_ref())?;
    let cost = model.cost(args.mode, lora.as_ref(), args.recompute);
    let batch = args.batch.batch(&cost)?;
    let count = model.count(batch, lora.as_ref())?;
    let exact = in_mode(&count.total, args.mode);

    let (step_seconds, peak) = (args.speed.step_seconds, args.speed.peak()?);
    let replicas = args.batch.data_parallel.unwrap_or(1);
    let devices = args.speed.devices.unwrap_or(replicas);
    ensure!(devices >= replicas, "--devices is {devices}, fewer than the {replicas} replicas of --data-parallel");
    let rate = |amount: f64| step_seconds.map(|seconds| amount / seconds / devices as f64);
    let utilization = |flops: f64| Some(rate(flops)? / peak?);

    let shortcut = match args.formula.as_str() {
        "6n" => Some(Shortcut::SixN),
        "simplified" => Some(Shortcut::Simplified),
        _ => None,
    };
    let formula = shortcut.map(|name| {
        let train = name.train(model.outline(), count.total.size, batch);
        let flops = if args.mode == Mode::Train { train } else { train / 3 };
        Comparison {
            name,
            flops,
            exact_flops: exact.masked(),
            exact_mfu: utilization(exact.masked() as f64),
            error_ratio: flops as f64 / exact.masked() as f64 - 1.0,
            error_full_attention_ratio: flops as f64 / exact.full() as f64 - 1.0,
        }
    });
    let flops = formula.as_ref().map_or(exact.masked(), |formula| formula.flops);
    let recomputed = cost.flops(&batch.one_sequence()).recomputed * batch.sequences as f64;
    Ok(Answer {
        model_type: model.model_type(),
        mode: args.mode,
        seq_len: batch.seq_len,
        decoder_seq_len: cost.has_decoder().then_some(batch.decoder_seq_len),
        global_batch_size: batch.sequences,
        tokens: batch.tokens(),
        flops,
        flops_per_token: flops as f64 / batch.tokens() as f64,
        speed: Speed {
            devices,
            step_seconds,
            peak_tflops: peak.map(|peak| peak / 1e12),
            tokens_per_second_per_device: rate(batch.tokens() as f64),
            flops_per_second_per_device: rate(flops as f64),
            mfu: utilization(flops as f64),
            mfu_full_attention: utilization(exact.full() as f64),
            hfu: utilization(exact.masked() as f64 + recomputed),
        },
        formula,
        count,
        uncounted: model.uncounted(),
        assumed: model.assumed(),
    })
}

fn in_mode(tally: &Tally, mode: Mode) -> Counts {
    if mode == Mode::Train { tally.train } else { tally.forward }
}

impl BatchFlags {
    fn batch(&self, cost: &Cost) -> Result<Batch> {
        let seq_len = match (self.seq_len, cost.fixed_length().map(|length| length as u64)) {
            (Some(given), Some(fixed)) if given != fixed => {
                bail!("--seq-len is {given}, but this model's inputs have {fixed} tokens; leave it out")
            }
            (given, fixed) => given.or(fixed).context("the cost of a token depends on the length; give --seq-len")?,
        };
        ensure!(cost.has_decoder() || self.decoder_seq_len.is_none(), "--decoder-seq-len is only for encoder-decoders");
        let factors = [self.micro_batch_size, self.grad_accum, self.data_parallel];
        Ok(Batch {
            sequences: self.global_batch_size.unwrap_or_else(|| factors.iter().flatten().product()),
            seq_len,
            decoder_seq_len: if cost.has_decoder() { self.decoder_seq_len.unwrap_or(seq_len) } else { 0 },
        })
    }
}

impl SpeedFlags {
    /// FLOP/s of one device.
    fn peak(&self) -> Result<Option<f64>> {
        let (None, Some(name)) = (self.peak_tflops, &self.device) else {
            return Ok(self.peak_tflops.map(|tflops| tflops * 1e12));
        };
        let table = super::devices::peak_table(self.config.as_deref())?;
        let device = table.require(name)?;
        let unpublished =
            || format!("no {} peak is published for {}; give --peak-tflops", self.precision.as_str(), device.name);
        device.flops(self.precision).with_context(unpublished).map(Some)
    }
}

/// Takes the names that the protocol has for a setting.
fn one_of<T>(names: &'static [&'static str]) -> impl TypedValueParser<Value = T>
where
    T: DeserializeOwned + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(names).try_map(|name| serde_json::from_value(name.into()))
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number| (1e-9..=1e12).contains(number))
        .ok_or("expected a positive number of seconds, such as 4.93")
}

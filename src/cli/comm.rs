//! `mfud comm`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

use super::flops::choice::{ModelFlags, length, size};
use crate::model::Size;
use crate::model::comm::{Layout, Strategy, Transfer};
use crate::text::{grouped, scaled, table};

/// Estimate the bytes and seconds that a parallel layout spends on communication in one step
#[derive(clap::Args)]
pub struct Args {
    /// A config file, a model or adapter folder, a preset, or a Hub id
    model: String,
    /// Replicas of the model
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = size())]
    data_parallel: u64,
    /// Ranks that share each sequence by ring attention
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = size())]
    context_parallel: u64,
    /// How the weights are kept [default: all three, side by side]
    #[arg(long, value_delimiter = ',')]
    strategy: Vec<StrategyName>,
    /// What one rank can send, with its unit: 50GB/s (bytes) or 400Gb/s (bits). Without it there are no seconds
    #[arg(long, value_name = "RATE", value_parser = bandwidth)]
    bandwidth: Option<f64>,
    /// Micro-batches in one optimizer step
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = size())]
    grad_accum: u64,
    /// Sequences in one forward pass of one replica
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = size())]
    micro_batch_size: u64,
    /// Tokens in a sequence; needed for context parallelism
    #[arg(long, value_name = "S", value_parser = length())]
    seq_len: Option<u64>,
    /// The type in which parameters are gathered
    #[arg(long, value_name = "TYPE", default_value = "bf16")]
    param_dtype: Dtype,
    /// The type in which gradients are reduced
    #[arg(long, value_name = "TYPE", default_value = "fp32")]
    grad_dtype: Dtype,
    /// The type of the keys and values, and of their gradients
    #[arg(long, value_name = "TYPE", default_value = "bf16")]
    activation_dtype: Dtype,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    choice: ModelFlags,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum StrategyName {
    Ddp,
    Fsdp,
    FsdpNoReshard,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Dtype {
    #[value(alias = "float32")]
    Fp32,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float16")]
    Fp16,
    #[value(alias = "float8")]
    Fp8,
}

impl Dtype {
    fn bytes(self) -> u64 {
        match self {
            Self::Fp32 => 4,
            Self::Bf16 | Self::Fp16 => 2,
            Self::Fp8 => 1,
        }
    }
}

#[derive(Serialize)]
struct Answer {
    #[serde(flatten)]
    size: Size,
    param_dtype: Dtype,
    grad_dtype: Dtype,
    bandwidth_bytes_per_second: Option<f64>,
    strategies: Vec<Plan>,
    uncounted: Vec<String>,
}

#[derive(Serialize)]
struct Plan {
    strategy: StrategyName,
    bytes_per_rank: u128,
    seconds: Option<f64>,
    collectives: Vec<Timed>,
}

#[derive(Serialize)]
struct Timed {
    #[serde(flatten)]
    transfer: Transfer,
    seconds: Option<f64>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let layout = args.layout()?;
    let model = args.choice.model(&args.model)?;
    let lora = model.lora(args.choice.lora().as_ref())?;
    let seconds = |bytes: u128| args.bandwidth.map(|bandwidth| bytes as f64 / bandwidth);
    let plan = |&name: &StrategyName| -> Result<Plan> {
        let strategy = match name {
            StrategyName::Ddp => Strategy::Ddp,
            StrategyName::Fsdp => Strategy::Fsdp { reshard: true },
            StrategyName::FsdpNoReshard => Strategy::Fsdp { reshard: false },
        };
        let transfers = model.transfers(strategy, layout, lora.as_ref())?;
        let bytes_per_rank = transfers.iter().map(|transfer| transfer.bytes_per_rank).sum();
        let timed = |transfer: Transfer| Timed { seconds: seconds(transfer.bytes_per_rank), transfer };
        let collectives = transfers.into_iter().map(timed).collect();
        Ok(Plan { strategy: name, bytes_per_rank, seconds: seconds(bytes_per_rank), collectives })
    };
    let names = if args.strategy.is_empty() { StrategyName::value_variants() } else { &args.strategy };
    let mut uncounted = model.uncounted().to_vec();
    if args.context_parallel > 1 && model.has_recurrence() {
        uncounted.push("what recurrent and convolutional layers pass between context-parallel ranks".into());
    }
    let answer = Answer {
        size: model.size(lora.as_ref()),
        param_dtype: args.param_dtype,
        grad_dtype: args.grad_dtype,
        bandwidth_bytes_per_second: args.bandwidth,
        strategies: names.iter().map(plan).collect::<Result<_>>()?,
        uncounted,
    };
    println!("{}", if args.json { serde_json::to_string_pretty(&answer)? } else { answer.text() });
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn layout(&self) -> Result<Layout> {
        let (replicas, ring) = (self.data_parallel, self.context_parallel);
        ensure!(replicas * ring > 1, "one rank sends nothing; give --data-parallel or --context-parallel");
        ensure!(ring == 1 || self.seq_len.is_some(), "--context-parallel needs --seq-len");
        let seq_len = self.seq_len.unwrap_or(0);
        ensure!(seq_len.is_multiple_of(ring), "--seq-len {seq_len} is not a multiple of --context-parallel {ring}");
        Ok(Layout {
            data_parallel: replicas,
            context_parallel: ring,
            grad_accum: self.grad_accum,
            micro_batch_tokens: self.micro_batch_size * seq_len,
            parameter_bytes: self.param_dtype.bytes(),
            gradient_bytes: self.grad_dtype.bytes(),
            activation_bytes: self.activation_dtype.bytes(),
        })
    }
}

impl Answer {
    fn text(&self) -> String {
        let heading = format!(
            "{} parameters in {}; {} gradients in {}. Per optimizer step:",
            grouped(self.size.parameters),
            name(self.param_dtype),
            grouped(self.size.trainable_parameters),
            name(self.grad_dtype),
        );
        let rows = self.strategies.iter().flat_map(Plan::rows);
        let mut text =
            format!("{heading}\n\n{}\n\n", table(&["", "Ranks", "Payload", "Sent per rank", "Seconds"], rows));
        text += &match self.bandwidth_bytes_per_second {
            Some(rate) => format!("At {} per rank, without latency or overlap with computation.", scaled(rate, "B/s")),
            None => "Seconds need --bandwidth, such as 50GB/s or 400Gb/s.".into(),
        };
        if !self.uncounted.is_empty() {
            text += &format!("\nNot counted: {}.", self.uncounted.join(", "));
        }
        text
    }
}

impl Plan {
    fn rows(&self) -> Vec<Vec<String>> {
        let bytes = |bytes: u128| scaled(bytes as f64, "B");
        let seconds = |seconds: Option<f64>| seconds.map_or("-".into(), |seconds| format!("{seconds:.4}"));
        let total =
            vec![name(self.strategy), String::new(), String::new(), bytes(self.bytes_per_rank), seconds(self.seconds)];
        let parts = self.collectives.iter().map(|Timed { transfer, seconds: time }| {
            let name = format!("  {}", transfer.name.replace('_', " "));
            vec![
                name,
                grouped(transfer.ranks),
                bytes(transfer.payload_bytes),
                bytes(transfer.bytes_per_rank),
                seconds(*time),
            ]
        });
        [total].into_iter().chain(parts).collect()
    }
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// Bytes per second. The unit is required, because links are sold in bits and measured in bytes.
fn bandwidth(text: &str) -> Result<f64, &'static str> {
    const WANTED: &str =
        "give a positive number and its unit: MB/s, GB/s, TB/s or GiB/s for bytes, Mb/s, Gb/s or Tb/s for bits";
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).ok_or(WANTED)?);
    let factor = match unit {
        "MB/s" => 1e6,
        "GB/s" => 1e9,
        "TB/s" => 1e12,
        "GiB/s" => f64::from(1 << 30),
        "Mb/s" | "Mbps" | "Mbit/s" => 1e6 / 8.0,
        "Gb/s" | "Gbps" | "Gbit/s" => 1e9 / 8.0,
        "Tb/s" | "Tbps" | "Tbit/s" => 1e12 / 8.0,
        _ => return Err(WANTED),
    };
    let rate = number.trim().parse::<f64>().map_err(|_| WANTED)? * factor;
    Some(rate).filter(|rate| (1.0..1e18).contains(rate)).ok_or(WANTED)
}

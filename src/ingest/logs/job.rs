//! What a log does not say about its job.

use crate::model::Recompute;
use crate::peak::Precision;

#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
#[group(id = "job")]
pub struct JobOptions {
    /// The name of the log's run [default: the file's name]
    #[arg(long, value_name = "NAME")]
    pub run: Option<String>,

    /// Tokens in one sequence
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u32).range(1..))]
    pub seq_len: Option<u32>,

    /// Sequences in one optimizer step, over all devices, where the log does not say
    #[arg(long, value_name = "SEQUENCES", value_parser = clap::value_parser!(u32).range(1..))]
    pub global_batch_size: Option<u32>,

    /// Devices of the whole job, over all nodes
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    pub devices: Option<u32>,

    /// The job's kind of device, as `mfud devices` names it
    #[arg(long, value_name = "NAME")]
    pub device: Option<String>,

    /// The format of the job's matrix products, which selects the peak [default: bf16]
    #[arg(long, value_name = "FORMAT")]
    pub precision: Option<Precision>,

    /// The whole cost of training on one token, in place of --model
    #[arg(long, value_name = "FLOPS")]
    pub flops_per_token: Option<f64>,

    /// What the job computes again in its backward pass: none, attention or full; changes HFU only [default: none]
    #[arg(long, value_name = "WHAT", value_parser = parse_recompute)]
    pub recompute: Option<Recompute>,
}

fn parse_recompute(text: &str) -> Result<Recompute, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "expected none, attention or full")
}

//! The flags that describe a job. `mfud run` hands them to the client, which takes them as declared by the user.

use serde_json::{Map, Value, json};

use super::say;
use crate::logs::JobOptions;
use crate::model_source;

/// The variables for the command. What the user has put into `MFUD_DECLARE` wins over a flag.
pub fn environment(job: &JobOptions) -> Vec<(&'static str, String)> {
    for (flag, is_set) in
        [("--global-batch-size", job.global_batch_size.is_some()), ("--devices", job.devices.is_some())]
    {
        if is_set {
            say(format_args!(
                "{flag} is not used: it describes a log that --follow reads, and ranks count for themselves"
            ));
        }
    }
    let targets = job.lora_targets.as_deref().unwrap_or(model_source::DEFAULT_LORA_TARGETS);
    let flags = [
        ("flops_per_token", json!(job.flops_per_token)),
        ("seq_len", json!(job.seq_len)),
        ("decoder_seq_len", json!(job.decoder_seq_len)),
        ("device", json!(job.device)),
        ("precision", json!(job.precision.map(|precision| precision.to_string()))),
        ("recompute", json!(job.recompute)),
        ("lora", job.lora_rank.map_or(Value::Null, |rank| model_source::lora(rank.into(), targets))),
    ];
    let mut declared: Map<_, _> =
        flags.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.into(), value)).collect();
    let mut variables = Vec::from_iter(job.run.clone().map(|run| ("MFUD_RUN", run)));
    let own = std::env::var("MFUD_DECLARE").ok().filter(|text| !text.is_empty());
    // A variable that is no JSON object is passed on as it is, for the client to point out.
    if let Ok(own) = own.map_or(Ok(Map::new()), |text| serde_json::from_str(&text))
        && !declared.is_empty()
    {
        declared.extend(own);
        variables.push(("MFUD_DECLARE", Value::Object(declared).to_string()));
    }
    variables
}

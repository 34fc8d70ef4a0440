//! What differs in the settings of runs.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::report::Run;

pub fn differences(runs: &[&Run]) -> BTreeMap<String, Vec<Value>> {
    // Configs of different families have different keys, and listing all of them would hide the rest.
    let one_family = runs.iter().all(|run| run.info.model_type == runs[0].info.model_type);
    let settings: Vec<_> = runs.iter().map(|run| settings(run, one_family)).collect();
    let names: BTreeSet<_> = settings.iter().flat_map(BTreeMap::keys).collect();
    let rows = names.into_iter().map(|name| {
        (name.clone(), settings.iter().map(|own| own.get(name).cloned().unwrap_or_default()).collect::<Vec<_>>())
    });
    rows.filter(|(_, values)| values.iter().any(|value| *value != values[0])).collect()
}

fn settings(run: &Run, with_config: bool) -> BTreeMap<String, Value> {
    let info = &run.info;
    let own = [
        ("model_type", json!(Some(&info.model_type).filter(|name| !name.is_empty()))),
        ("seq_len", json!(info.seq_len.map(|length| length.round() as u64))),
        ("batch_tokens_per_device", json!(run.slots_per_step_per_device.map(|slots| slots.round() as u64))),
        ("world_size", json!(info.world_size)),
        ("devices", json!(run.devices)),
        ("device_name", json!(info.device_name)),
        ("precision", json!(info.precision)),
        ("peak_tflops", json!(info.peak_flops_per_device.map(|peak| (peak / 1e3).round() / 1e9))),
        ("mode", json!(info.mode)),
        ("recompute", json!(info.recompute)),
        ("parallel.tp", json!(info.parallel.tp)),
        ("parallel.pp", json!(info.parallel.pp)),
        ("parallel.cp", json!(info.parallel.cp)),
        ("parallel.ep", json!(info.parallel.ep)),
    ];
    let config = run.config.clone().into_iter().filter(|(key, _)| with_config || !key.starts_with("model."));
    own.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(config).collect()
}

//! The answer of `mfud flops` as text.

use super::{Answer, Comparison, in_mode};
use crate::model::{Mode, Tally};
use crate::text::{grouped, percent, scaled, table};

pub fn columns(names: &[impl AsRef<str>]) -> String {
    let line =
        |names: &[_]| names.iter().map(|name| format!("  {:22}", AsRef::<str>::as_ref(name))).collect::<String>();
    names.chunks(4).map(|names| line(names).trim_end().to_owned()).collect::<Vec<_>>().join("\n")
}

pub fn answer(answer: &Answer) -> String {
    let sections = [heading(answer), breakdown(answer), totals(answer), speed(answer), notes(answer)];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n\n")
}

fn heading(answer: &Answer) -> String {
    let size = answer.count.total.size;
    let mut text = format!("{}: {} parameters", answer.model_type, grouped(size.parameters));
    text += &format!(", {} active", grouped(size.active_parameters));
    if size.trainable_parameters != size.parameters {
        text += &format!(", {} trainable", grouped(size.trainable_parameters));
    }
    let (batch, length) = (grouped(answer.global_batch_size), grouped(answer.seq_len));
    let pass = if answer.mode == Mode::Train { "forward and backward" } else { "forward only" };
    let decoder = answer.decoder_seq_len.map(|length| format!(", and {batch} × {} in the decoder", grouped(length)));
    format!(
        "{text}\nOne step: {batch} × {length} = {} tokens{}; {pass}",
        grouped(answer.tokens),
        decoder.unwrap_or_default()
    )
}

fn breakdown(answer: &Answer) -> String {
    let whole = in_mode(&answer.count.total, answer.mode).masked() as f64;
    let row = |name: &str, count: String, tally: &Tally| {
        let flops = in_mode(tally, answer.mode).masked() as f64;
        let (per_token, per_step) = (scaled(flops / answer.tokens as f64, "FLOP"), scaled(flops, "FLOP"));
        vec![name.into(), count, grouped(tally.size.parameters), per_token, per_step, percent(flops / whole)]
    };
    let blocks = answer.count.blocks.iter().map(|it| row(&it.block, it.count.to_string(), &it.tally));
    let rows = blocks.chain([row("total", String::new(), &answer.count.total)]);
    table(&["Block", "Count", "Parameters", "Per token", "Per step", "Share"], rows)
}

fn totals(answer: &Answer) -> String {
    let exact = in_mode(&answer.count.total, answer.mode);
    let mut rows = vec![
        ("matrices", exact.linear),
        ("attention, masked", exact.attention_masked),
        ("convolutions and recurrences", exact.other),
        ("model FLOPs", exact.masked()),
        ("with full attention", exact.full()),
    ];
    rows.extend(answer.formula.as_ref().map(|formula| ("by the formula", formula.flops)));
    let row = |(name, flops): (&str, u128)| vec![name.into(), grouped(flops / answer.tokens), grouped(flops)];
    let text = table(&["FLOPs", "Per token", "Per step"], rows.into_iter().filter(|(_, flops)| *flops > 0).map(row));
    answer.formula.iter().fold(text, |text, formula| format!("{text}\n\n{}", comparison(formula)))
}

fn comparison(formula: &Comparison) -> String {
    let [masked, full] = [formula.error_ratio, formula.error_full_attention_ratio].map(|error| 100.0 * error);
    format!(
        "{} is {masked:+.1}% from the exact count, and {full:+.1}% from that with full attention.",
        formula.name.formula()
    )
}

fn speed(answer: &Answer) -> String {
    let speed = &answer.speed;
    let (Some(seconds), Some(flops), Some(tokens)) =
        (speed.step_seconds, speed.flops_per_second_per_device, speed.tokens_per_second_per_device)
    else {
        return speed.peak_tflops.map(|_| "MFU needs --step-seconds.".into()).unwrap_or_default();
    };
    let devices = if speed.devices == 1 { "1 device".into() } else { format!("{} devices", grouped(speed.devices)) };
    let rates = format!("{} and {} tokens/s per device", scaled(flops, "FLOP/s"), grouped(tokens.round() as u128));
    let mut text = format!("{seconds} s a step on {devices}: {rates}\n");
    let (Some(peak), Some(mfu), Some(full)) = (speed.peak_tflops, speed.mfu, speed.mfu_full_attention) else {
        return text + "MFU needs --device or --peak-tflops.";
    };
    let exact = answer.formula.as_ref().and_then(|formula| formula.exact_mfu);
    text += &format!("MFU {} of {peak} TFLOP/s", percent(mfu));
    text.extend(exact.map(|exact| format!(" by the formula; {} by the exact count", percent(exact))));
    text += &format!("; {} with full attention", percent(full));
    text.extend(speed.hfu.filter(|hfu| *hfu > exact.unwrap_or(mfu)).map(|hfu| format!("; HFU {}", percent(hfu))));
    if mfu > 1.0 {
        text += "\nNo device exceeds its peak: check the batch, --devices and --precision.";
    }
    text
}

fn notes(answer: &Answer) -> String {
    let notes = [("Not counted", answer.uncounted), ("Assumed", answer.assumed)];
    let lines = notes
        .iter()
        .filter(|(_, items)| !items.is_empty())
        .map(|(title, items)| format!("{title}: {}.", items.join(", ")));
    lines.collect::<Vec<_>>().join("\n")
}

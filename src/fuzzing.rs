//! What the targets of `fuzz/` call. Each function takes any bytes the way that mfud takes them, opens no file or
//! socket, and panics where a promise is broken. It returns whether the bytes led to a figure, as seeds should.

use std::collections::HashMap;
use std::fmt::Debug;

use crate::export::prometheus;
use crate::hub::Status;
use crate::journal::{Overrides, Player, Replay};
use crate::ledger::{Input, Ledger, Settings};
use crate::logs::{self, JobOptions};
use crate::model::comm::{Layout, Strategy};
use crate::model::{Batch, MAX_SEQ_LEN, Mode, Model, Recompute, Shortcut};
use crate::page;
use crate::peak::PeakTable;
use crate::report::{self, Collector, text};
use crate::trace::kernels;
use crate::{model_source, protocol, trace};

/// Protocol lines, a second apart, each after the digit of its connection. A digit alone closes that connection, and
/// an empty line is a silence that outlasts every deadline of the ledger.
pub fn protocol(input: &[u8]) -> bool {
    let (mut ledger, mut scraper, mut now) = (Ledger::default(), Scraper::default(), 0.0);
    let mut has_mfu = false;
    for line in input.split(|&byte| byte == b'\n') {
        now += if line.is_empty() { 100.0 } else { 1.0 };
        if let Some((digit, line)) = line.split_first() {
            let connection = u64::from(digit.wrapping_sub(b'0'));
            let input = match protocol::parse(line) {
                Ok(message) => Input::Message { connection, message },
                Err(_) if line.is_empty() => Input::Disconnect { connection },
                Err(_) => continue,
            };
            _ = ledger.handle(now, &input);
        }
        ledger.tick(now);
        std::iter::from_fn(|| ledger.poll_event()).for_each(|event| assert_finite(&event));
        let status = Status { runs: ledger.runs(now), ..Status::default() };
        has_mfu |= status.runs.iter().any(|run| run.mfu.is_some());
        scraper.scrape(&status);
    }
    has_mfu
}

/// A `config.json`, with an adapter's settings under `peft_config` if it has any.
pub fn model(input: &[u8]) -> bool {
    let Ok(config) = model_source::parse(input) else { return false };
    let Ok(model) = Model::from_value(&config) else { return false };
    let Ok(lora) = model.lora(None) else { return false };
    let cost = model.cost(Mode::Train, lora.as_ref(), Recompute::Full);
    // The least and the most that the flags allow.
    for (size, length) in [(1, 1), (1 << 20, MAX_SEQ_LEN)] {
        let batch = Batch { sequences: size, seq_len: length, decoder_seq_len: length };
        assert_finite(&cost.flops(&batch.one_sequence()));
        if let Ok(count) = model.count(batch, lora.as_ref()) {
            let (forward, train) = (count.total.forward, count.total.train);
            assert!(forward.masked() <= train.masked() && train.masked() <= train.full(), "{count:?}");
            Shortcut::Simplified.train(model.outline(), count.total.size, batch);
        }
        let layout = Layout {
            data_parallel: size,
            context_parallel: size,
            grad_accum: size,
            micro_batch_tokens: size * length,
            parameter_bytes: 4,
            gradient_bytes: 4,
            activation_bytes: 4,
        };
        _ = model.transfers(Strategy::Fsdp { reshard: true }, layout, lora.as_ref());
    }
    true
}

/// Lines of neuron-monitor's output.
pub fn neuron(input: &[u8]) -> bool {
    let (mut status, mut scraper, peaks) = (Status::default(), Scraper::default(), PeakTable::default());
    let mut has_report = false;
    for line in input.split(|&byte| byte == b'\n') {
        if let Some(devices) = status.hardware.neuron.get_or_insert_default().take_line(line, &peaks) {
            (status.hardware.devices, has_report) = (devices, true);
            scraper.scrape(&status);
        }
    }
    has_report
}

/// A training log. One of an odd length is read without `--global-batch-size`.
pub fn log(input: &[u8]) -> bool {
    let job = JobOptions {
        seq_len: Some(4096),
        global_batch_size: input.len().is_multiple_of(2).then_some(32),
        devices: Some(8),
        flops_per_token: Some(5e9),
        device: Some("h100-sxm".into()),
        ..JobOptions::default()
    };
    let (mut collector, mut player) = (Collector::default(), Player::default());
    let mut play = |time, input| player.play(time, &input, &mut collector);
    _ = logs::replay(input, "log", &job, &Settings::default(), &mut play);
    player.finish(None, &mut collector);
    summarise(collector)
}

/// Segments of a journal, joined.
pub fn journal(input: &[u8]) -> bool {
    let mut collector = Collector::default();
    let mut replay = Replay::new(Overrides::default(), &mut collector);
    _ = replay.read(input, "journal");
    replay.finish();
    summarise(collector)
}

/// A recording of PyTorch's operators.
pub fn operators(input: &[u8]) -> bool {
    let Ok(operators) = trace::count_operators(input) else { return false };
    for term in operators.calls.values().flatten() {
        assert_finite(term);
        assert!([term.visible, term.backward].iter().all(|part| (0.0..=term.flops.ceil()).contains(part)), "{term:?}");
    }
    let unseen = operators.unseen_share(&operators.gradients);
    assert!((0.0..=1.0).contains(&unseen), "{unseen} is no share");
    operators.calls.values().flatten().any(|term| term.flops > 0.0)
}

/// Traces of PyTorch's profiler, with a zero byte between them. An odd length gives the untraced step's time.
pub fn kernels(input: &[u8]) -> bool {
    let peaks = PeakTable::default();
    let options = kernels::Options {
        step_seconds: (input.len() % 2 == 1).then_some(0.1),
        steps: None,
        device: None,
        peak: &|device, precision| peaks.flops(device, precision),
    };
    let traces = input.split(|&byte| byte == 0).map(|trace| (String::new(), Ok(trace)));
    let Ok(profile) = kernels::profile(traces, &options) else { return false };
    let changes = kernels::Changes::between(&profile, &profile).ok();
    assert_finite(&(&profile, &changes));
    for step in profile.ranks.iter().flat_map(|rank| [rank.traced, rank.traced_step, rank.step]).flatten() {
        assert!(step.parts().iter().all(|(_, seconds)| *seconds >= 0.0), "{step:?}");
    }
    assert!(profile.findings.iter().all(|it| (0.0..=1.0).contains(&it.finding.share)), "{:?}", profile.findings);
    let text = report::profile::describe(&profile, changes.as_ref());
    assert!(!text.contains(|letter: char| letter.is_control() && letter != '\n'), "{text:?}");
    assert!(!page::profile::document(&profile, changes.as_ref()).contains("<script"));
    let json = serde_json::to_string(&profile).expect("a profile can be written as JSON");
    serde_json::from_str::<kernels::Profile>(&json).expect("a profile can be read back");
    profile.ranks.iter().any(|rank| rank.traced.is_some())
}

/// Writes every form of `mfud report`.
fn summarise(collector: Collector) -> bool {
    let runs = collector.into_runs();
    for run in &runs {
        // Windows and regressions are left out, since they hold NaN for what is unknown.
        assert_finite(&(run.started, run.ended, &run.tally, &run.figures, run.hardware, &run.seconds));
        assert_finite(&(&run.info, run.tokens, &run.cold_start, &run.steady_state, &run.ranks));
        text::describe(run);
    }
    serde_json::to_vec(&runs).expect("a report can be written as JSON");
    page::document(&runs);
    runs.iter().any(|run| run.figures.mfu.is_some())
}

/// Holds each scrape to the ones before it.
#[derive(Default)]
struct Scraper {
    counters: HashMap<String, f64>,
    began: HashMap<String, Option<f64>>,
}

impl Scraper {
    fn scrape(&mut self, status: &Status) {
        assert_finite(status);
        for run in &status.runs {
            // A new run under an earlier one's name has new counters.
            if self.began.insert(run.run.to_string(), run.began).is_some_and(|before| before != run.began) {
                let label = prometheus::label("run", &run.run);
                self.counters.retain(|series, _| !series.contains(&label));
            }
        }
        let text = prometheus::render(status);
        let mut seen = HashMap::new();
        for line in text.split_terminator('\n').filter(|line| !line.starts_with('#')) {
            let (series, value) = line.rsplit_once(' ').expect("a sample has a value");
            let value: f64 = value.parse().expect("a value is a number");
            assert!(seen.insert(series, value).is_none(), "a series stands twice: {line}");
            if series.split('{').next().is_some_and(|name| name.ends_with("_total")) {
                let before = self.counters.insert(series.into(), value).unwrap_or(0.0);
                assert!(value >= before, "a counter fell from {before}: {line}");
            }
        }
    }
}

/// JSON and scrapes hide a number that is not finite, and `Debug` spells it out.
fn assert_finite(figures: &impl Debug) {
    let text = format!("{figures:?}").replace(r"\\", "").replace(r#"\""#, "");
    for outside_strings in text.split('"').step_by(2) {
        let mut words = outside_strings.split(|c: char| !c.is_ascii_alphanumeric());
        assert!(!words.any(|word| word == "NaN" || word == "inf"), "a figure is not finite: {outside_strings}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Fault;

    #[test]
    #[should_panic(expected = "not finite")]
    fn an_infinite_figure_is_noticed() {
        assert_finite(&("a\\", Some(f64::NEG_INFINITY)));
    }

    #[test]
    fn a_name_is_no_figure() {
        assert_finite(&("NaN", "a\" inf", 1.0));
    }

    #[test]
    #[should_panic(expected = "a counter fell from 2")]
    fn a_falling_counter_is_noticed() {
        let (mut scraper, mut status) = (Scraper::default(), Status::default());
        for count in [2, 1] {
            status.health.rejected.insert(Fault::Limit, count);
            scraper.scrape(&status);
        }
    }
}

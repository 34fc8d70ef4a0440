use serde_json::json;

use super::configs::{Configs, without_secrets};
use super::record::{Header, Record, VERSION};
use super::recorder::{Piece, Recorder};
use super::{Origin, Overrides, Replay, ReplayObserver, parse_size};
use crate::ledger::{Input, Ledger, RunView};
use crate::protocol::{self, Hello};

/// The run `r` as each ledger of a replay left it.
impl ReplayObserver for Vec<RunView> {
    fn end(&mut self, ledger: &Ledger, now: f64, _: Option<&Origin>) {
        self.extend(ledger.run(now, "r"));
    }
}

fn send(recorder: &mut Recorder, time: f64, connection: u64, message: serde_json::Value) {
    let message = protocol::parse(message.to_string().as_bytes()).unwrap();
    recorder.record(time, &Input::Message { connection, message });
}

/// 8,000 tokens a second are an MFU of 40%.
fn hello(attempt: &str) -> serde_json::Value {
    json!({"type": "hello", "v": 1, "run": "r", "attempt": attempt, "flops_per_token": 50e9, "device": {"peak_tflops": 1000}})
}

fn train(recorder: &mut Recorder, connection: u64, start: f64, steps: std::ops::RangeInclusive<u32>) {
    for step in steps {
        let report = json!({"type": "step", "step": step, "t": step, "tokens": 8000 * step});
        send(recorder, start + f64::from(step), connection, report);
    }
}

/// A recorder whose writer hangs after ten steps, while settings fill the queue.
fn overflowed() -> Recorder {
    let mut recorder = Recorder::new(usize::MAX, 10_000);
    recorder.record(0.0, &Input::Settings(Box::default()));
    send(&mut recorder, 0.0, 0, hello("a"));
    train(&mut recorder, 0, 0.0, 0..=10);
    let model = json!({"model_type": "gpt2", "n_embd": 64, "n_layer": 1, "n_head": 1, "vocab_size": 9, "note": "x".repeat(10_000)});
    recorder
        .record(10.0, &Input::Settings(Box::new(crate::ledger::Settings { model: Some(model), ..Default::default() })));
    recorder.record(10.0, &Input::Settings(Box::default()));
    recorder
}

fn replay(recorder: &mut Recorder) -> Vec<RunView> {
    let (mut text, mut segment) = (Vec::new(), 0);
    for piece in recorder.take().pieces {
        match piece {
            Piece::Start { time, gap, configs, state } => {
                segment += 1;
                let (recording, host, mfud) = Default::default();
                let header = Header { v: VERSION, time, recording, segment, host, mfud, follows: None, gap };
                Record::Header(header).write_line(&mut text);
                text.extend(configs.iter().flat_map(|config| &config.line).chain(&state));
            }
            Piece::Lines(lines) => text.extend(lines),
        }
    }
    let mut views = Vec::new();
    let mut replay = Replay::new(Overrides::default(), &mut views);
    replay.read(&text[..], "memory").unwrap();
    replay.finish();
    views
}

#[test]
fn a_full_queue_drops_and_counts() {
    let mut recorder = overflowed();
    train(&mut recorder, 0, 0.0, 11..=30);
    assert_eq!(recorder.take().dropped, 1 + 20);
}

#[test]
fn totals_bridge_dropped_reports() {
    let mut recorder = overflowed();
    train(&mut recorder, 0, 0.0, 11..=30);
    recorder.resume();
    let [view] = &replay(&mut recorder)[..] else { panic!("the run was split") };
    assert_eq!((view.total.tokens, view.total.figures.mfu), (30.0 * 8000.0, Some(0.4)));
}

#[test]
fn dropped_training_is_not_booked_as_a_restart() {
    let mut recorder = overflowed();
    train(&mut recorder, 0, 0.0, 11..=30);
    recorder.record(30.0, &Input::Disconnect { connection: 0 });
    send(&mut recorder, 31.0, 1, hello("b"));
    train(&mut recorder, 1, 31.0, 0..=5);
    recorder.resume();
    let totals = replay(&mut recorder).into_iter().map(|view| (view.total.tokens, view.total.tally.seconds.restart));
    assert_eq!(totals.collect::<Vec<_>>(), [(10.0 * 8000.0, 0.0), (0.0, 0.0)]);
}

#[test]
fn configs_are_bounded_and_their_room_is_freed() {
    let mut configs = Configs::default();
    let mut store = |text: String| {
        configs.take_from(&mut Hello { model: Some(text.as_str().into()), ..Hello::new("r") }, 1000).unwrap()
    };
    let large = store("x".repeat(900));
    assert!(store("y".repeat(100)).line.is_empty());
    drop(large);
    assert!(!store("y".repeat(100)).line.is_empty());
}

#[test]
fn what_flops_depend_on_is_no_secret() {
    let config =
        json!({"num_experts_per_token": 2, "task_type": "TOKEN_CLS", "target_modules": ["key"], "limit": "NaN"});
    assert_eq!(without_secrets(config.clone()), config);
    let nested = json!({"storage": {"credentials": {"id": "a"}, "url": "https://host/m?signature=b"}});
    assert_eq!(without_secrets(nested), json!({"storage": {"credentials": {"id": "[redacted]"}, "url": "[redacted]"}}));
}

#[test]
fn sizes_are_decimal_or_binary() {
    let sizes = ["100000", "500MB", "1.5 G", "2GiB", "1mi"].map(|text| parse_size(text).unwrap());
    assert_eq!(sizes, [100_000, 500_000_000, 1_500_000_000, 2 << 30, 1 << 20]);
    assert!(["", "0", "99kB", "-1GB", "GB", "1 XB", "nan"].iter().all(|text| parse_size(text).is_err()));
}

#[test]
fn every_field_of_a_report_is_read_back_as_it_was() {
    let report = json!({
        "step": 1_u64 << 53, "t": 0.1 + 0.2, "tokens": 8000.0, "slots": 2_f64.powi(63) + 2048.0,
        "length_squares": 2_f64.powi(64), "decoder_tokens": 0.0, "parts": {"\"frozen\"": {"tokens": 7.0}},
        "flops": 1e30, "data_wait": 1e-9, "forward": 2.5, "paused": {"eval\n": 3.0}, "pause": "a\\b",
        "hidden_pauses": "in_steps",
    });
    let record = json!({"type": "step", "time": 1.8e9 + 1e-6, "connection": 3, "report": report});
    let mut line = Vec::new();
    Record::parse(&record.to_string()).unwrap().write_line(&mut line);
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&line).unwrap(), record);
}

//! Seeds, made of the tests' data and the examples of the docs.

use std::path::Path;
use std::{fs, io};

use flate2::read::GzDecoder;
use serde_json::{Value, json};

/// The text of each such file in a folder of `tests/data`.
pub fn files(folder: &str, extension: &str) -> Vec<String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(folder);
    let mut paths: Vec<_> = folder.read_dir().expect("the folder exists").flatten().map(|file| file.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|own| own == extension));
    paths.sort();
    paths.iter().map(|path| fs::read_to_string(path).expect("the data is text")).collect()
}

/// The first block of JSON on a page.
fn example(page: &str) -> &str {
    page.split("```json\n").nth(1).and_then(|rest| rest.split("```").next()).expect("the page has an example")
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).expect("the data is JSON")
}

fn llama() -> Value {
    parse(include_str!("../data/flops/configs/small-llama.json"))
}

pub fn conversations() -> Vec<String> {
    let documented = example(include_str!("../../docs/protocol.md")).lines().map(|line| format!("0{line}\n"));
    let mut seeds = vec![documented.collect()];
    let t5 = parse(include_str!("../data/flops/configs/small-t5.json"));
    for (scope, cost) in [
        ("replica", json!({"flops_per_token": 5e9, "flops_source": "measured"})),
        (
            "shard",
            json!({"model": llama(), "seq_len": 512, "lora": {"r": 8, "target_modules": ["q_proj"]}, "recompute": "full"}),
        ),
        ("job", json!({"model": t5, "seq_len": 512, "decoder_seq_len": 64, "precision": "fp8"})),
    ] {
        seeds.push(restarted_job(scope, &cost));
    }
    seeds
}

/// Two ranks that send nearly every field. One is lost, and comes back as a new attempt from an earlier step.
fn restarted_job(scope: &str, cost: &Value) -> String {
    let hello = |connection: u32, attempt: &str| {
        let own = json!({
            "type": "hello", "v": 1, "run": "a", "rank": connection % 2, "world_size": 2, "attempt": attempt,
            "first_step": 0, "log_every": 1, "warmup_steps": 1, "token_scope": scope, "replies": true,
            "parallel": {"tp": 1, "pp": 2, "cp": 1, "stage": connection % 2},
            "device": {"name": "h100-sxm", "uuid": "GPU-0", "count": 1, "peak_tflops": 900},
            "parts": {"teacher": {"flops_per_token": 1e6, "mode": "forward"}},
        });
        format!("{connection}{}\n", merged(own, cost))
    };
    let step = |connection: u32, step: u32| {
        let report = json!({
            "type": "step", "step": step, "t": 2 * step, "tokens": 900 * step, "slots": 1024 * step,
            "length_squares": 400_000 * step, "decoder_tokens": 128 * step, "data_wait": f64::from(step) / 8.0,
            "forward": f64::from(step) / 4.0, "paused": {"eval": step / 2}, "pause": (step == 1).then_some("eval"),
            "parts": {"teacher": {"tokens": 900 * step}}, "hidden_pauses": (scope == "job").then_some("in_steps"),
        });
        format!("{connection}{report}\n")
    };
    let mut lines = vec![hello(0, "a"), hello(1, "a")];
    lines.extend((0..3).flat_map(|number| [step(0, number), step(1, number)]));
    lines.extend(["1\n\n".into(), hello(3, "b"), step(3, 0), step(3, 3), step(0, 3), r#"0{"type":"bye"}"#.into()]);
    lines.concat()
}

/// Published configs, every case of every family, a model of blocks, and adapters.
pub fn configs() -> Vec<String> {
    let adapters = [
        json!({"r": 8, "target_modules": "all-linear", "rank_pattern": {"q_proj": 4}}),
        json!({"r": 8, "target_modules": ".*(q|v|in|attn).*", "modules_to_save": ["lm_head"]}),
    ];
    let mut seeds = files("flops/configs", "json");
    seeds.push(example(include_str!("../../docs/models.md")).into());
    for family in files("flops/families", "jsonl") {
        // The later cases hold only what differs from the first.
        let cases: Vec<_> = family.lines().map(|case| parse(case)["written"].take()).collect();
        seeds.extend(cases.iter().map(|case| merged(cases[0].clone(), case).to_string()));
    }
    seeds.extend(adapters.map(|adapter| merged(llama(), &json!({"peft_config": adapter})).to_string()));
    seeds
}

/// Each of an even length, which gives it all the flags.
pub fn logs() -> Vec<String> {
    let mut logs = files("logs", "log");
    // What MaxText and Automodel say of their length, their pauses and their ends.
    let maxtext =
        ["Config param steps: 9", "Completed eval", "Training stopped: ", "restoring from this run's directory"];
    logs.push(interleaved(include_str!("../data/logs/maxtext.log"), &maxtext));
    logs.push(interleaved(include_str!("../data/logs/automodel.log"), &["- Max train steps: 50", "[val]"]));
    logs.into_iter().map(|log| if log.len() % 2 == 0 { log } else { log + "\n" }).collect()
}

/// The log, and then the log again with one of `others` before each of its first lines.
fn interleaved(log: &str, others: &[&str]) -> String {
    let others = others.iter().chain(std::iter::repeat(&""));
    log.lines().zip(others).fold(log.to_owned(), |text, (line, other)| format!("{text}{other}\n{line}\n"))
}

/// The whole journal, and each segment.
pub fn journals() -> Vec<String> {
    let mut seeds = files("journal/v1", "jsonl");
    seeds.push(seeds.concat());
    seeds
}

/// The recordings of few operators.
pub fn recordings() -> Vec<String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/operators");
    let read = |name| {
        let file = fs::File::open(folder.join(format!("{name}.json.gz"))).expect("the recording exists");
        io::read_to_string(GzDecoder::new(file)).expect("the data is text")
    };
    ["bilinear", "chunked_head", "compiled_checkpoint", "conv", "flash", "h200_lstm", "math", "penalty"]
        .map(read)
        .into()
}

/// `-` lists the keys to take out.
fn merged(mut object: Value, changes: &Value) -> Value {
    for (key, value) in changes.as_object().into_iter().flatten() {
        object[key] = value.clone();
    }
    for key in changes["-"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        object.as_object_mut().and_then(|fields| fields.remove(key));
    }
    object
}

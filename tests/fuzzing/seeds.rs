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
    ["bilinear", "chunked_head", "compiled_checkpoint", "conv", "flash", "h200_lstm", "math", "penalty"]
        .map(|name| unpacked("operators", name))
        .into()
}

fn unpacked(folder: &str, name: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/data/{folder}/{name}.json.gz"));
    io::read_to_string(GzDecoder::new(fs::File::open(path).expect("the file exists"))).expect("the data is text")
}

/// A real trace, and small ones with each kind of event: alone, and as two ranks, of an odd and an even length.
pub fn traces() -> Vec<String> {
    let pair = format!("{}\0{}", small_trace(0, "ProfilerStep#1"), small_trace(1, "ProfilerStep#1"));
    vec![unpacked("traces", "llama_graphs"), small_trace(0, "train_step"), format!("{pair} "), pair]
}

fn small_trace(rank: u32, step: &str) -> String {
    let event = |category: &str, name: &str, start: u32, length: u32, args: &Value| json!({"cat": category, "name": name, "tid": 1, "ts": start, "dur": length, "args": args});
    let shaped = |sizes: Value, values: &[&str]| json!({"Input Dims": sizes, "Input type": ["c10::Half"], "Concrete Inputs": values, "Sequence number": 4});
    let (none, product, heads) = (json!({}), shaped(json!([[2, 8, 99], [2, 99, 8]]), &[]), [1, 2, 8, 4]);
    let convolution = shaped(json!([[1, 3, 9, 9], [4, 3, 3, 3]]), &["", "", "", "[2, 2]", "[1]", "[1, 1]", "False"]);
    let attention = shaped(json!([heads, heads, heads]), &["", "", "", "0.", "True"]);
    let launches = [
        ("enumerate(DataLoader)#", &none, "__amd_rocclr_copyBuffer"),
        ("aten::convolution", &convolution, "_ZN7cutlass6KernelINS_4conv23ImplicitGemmConvolutionIfEEEEv"),
        ("aten::bmm", &product, "void cutlass::Kernel2<cutlass_75_tensorop_s1688gemm_f16_align1>(Params)"),
        ("aten::_softmax", &none, "void at::elementwise_kernel<(8)>(0), MulFunctor<float> >(int)"),
        ("aten::bmm", &product, "ampere_sgemm_128x64_nn"),
        ("aten::_scaled_dot_product_flash_attention", &attention, "flash_fwd_kernel"),
        ("autograd::engine::evaluate_function: BmmBackward0", &product, "<script>\u{1b}"),
        ("Optimizer.step#SGD.step", &none, "void multi_tensor_apply_kernel<SGDFunctor<2>>(int)"),
        ("record_param_comms", &json!({"Process Group Name": "0", "Collective name": "allreduce"}), "ncclKernel"),
    ];
    let mut events = vec![event("user_annotation", step, 0, 95_000, &none)];
    for (place, (operator, args, kernel)) in (0..).zip(launches) {
        let (start, joined) = (place * 7000, json!({"correlation": place}));
        events.push(event("cpu_op", operator, start, 900, args));
        events.push(event("cuda_runtime", "cudaLaunchKernel", start + 10, 5, &joined));
        events.push(event(
            "kernel",
            kernel,
            start + 20,
            if place == 8 { 20_000 - 15_000 * rank } else { 6000 },
            &joined,
        ));
    }
    events.push(event("cpu_op", "aten::linear", 42_100, 100, &product));
    events.push(event("cuda_runtime", "cudaStreamSynchronize", 60_000, 9000, &none));
    events.push(event("cuda_runtime", "cudaFree", 80_000, 2000, &none));
    let devices = json!([{"id": 0, "name": "NVIDIA H200"}]);
    json!({"deviceProperties": devices, "distributedInfo": {"rank": rank, "world_size": 3}, "traceEvents": events})
        .to_string()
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

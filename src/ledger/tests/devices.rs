use super::*;

const H100: &str = "NVIDIA H100 NVL";
const A100: &str = "NVIDIA A100-SXM4-80GB";

fn gpu(index: u32, name: &str) -> DeviceSample {
    DeviceSample {
        index,
        uuid: Some(format!("GPU-{index}")),
        name: name.into(),
        interval: 1.0,
        ..DeviceSample::default()
    }
}

fn peak(node: &[&str], daemon_tflops: Option<f64>, device: Value) -> Option<(f64, &'static str)> {
    let mut bench = Bench::default();
    bench.configure(Settings { peak_tflops: daemon_tflops, ..Settings::default() });
    bench.start(json!({"device": device}));
    bench.handle(Input::Devices((0..).zip(node).map(|(index, name)| gpu(index, name)).collect())).unwrap();
    let info = bench.run().info;
    info.peak_flops_per_device.map(|flops| (flops / 1e12, info.peak_source))
}

#[test]
fn the_peak_is_the_first_that_is_known() {
    let mixed = [H100, A100];
    assert_eq!(peak(&mixed, Some(7.0), json!({"peak_tflops": 5, "name": A100})), Some((5.0, "declared")));
    assert_eq!(peak(&mixed, Some(7.0), json!({"name": A100})), Some((7.0, "daemon")));
    assert_eq!(peak(&mixed, None, json!({"name": A100, "uuid": "GPU-0"})), Some((312.0, "name")));
    assert_eq!(peak(&mixed, None, json!({"uuid": "GPU-1"})), Some((312.0, "sampled")));
    assert_eq!(peak(&[A100, A100], None, json!({})), Some((312.0, "node")));
}

#[test]
fn a_peak_is_never_guessed() {
    assert_eq!(peak(&[H100, A100], None, json!({})), None);
    assert_eq!(peak(&[H100, A100], None, json!({"index": 1})), None, "CUDA's index need not be NVML's");
    assert_eq!(peak(&[A100], None, json!({"name": "cpu", "uuid": "GPU-0"})), None);
}

/// Trains at 40% on GPU 0 for the steps of one window, sampled each second.
fn train(bench: &mut Bench, window: u64, sample: &DeviceSample) {
    for step in window * 10 + 1..=window * 10 + 10 {
        bench.wait(1.0);
        bench.handle(Input::Devices(vec![sample.clone(), DeviceSample { ofu: Some(1.0), ..gpu(1, H100) }])).unwrap();
        bench.steady(1, step);
    }
}

fn on_gpu_0() -> Bench {
    let mut bench = Bench::default();
    bench.start(json!({"device": {"uuid": "GPU-0", "peak_tflops": 1000}}));
    bench
}

#[test]
fn a_window_has_the_counters_of_its_own_devices() {
    let mut bench = on_gpu_0();
    let sample = DeviceSample {
        ofu: Some(0.45),
        power_watts: Some(640.0),
        memory_used_bytes: Some(6e10),
        slowdown: Some(0.1),
        ..gpu(0, H100)
    };
    train(&mut bench, 0, &sample);
    let window = bench.window();
    assert_near(window.hardware.ofu, 0.45);
    assert_near(window.hardware.joules_per_token, 0.08);
    assert_near(window.hardware.peak_memory_bytes, 6e10);
    assert_near(window.hardware.throttled_seconds, 1.0);
    assert_eq!(window.mfu_exceeds_ofu, Some(false));
    train(&mut bench, 1, &DeviceSample { ofu: Some(0.3), ..sample });
    assert_eq!(bench.window().mfu_exceeds_ofu, Some(true));
    assert_near(bench.run().total.hardware.joules, 12_800.0);
}

#[test]
fn idle_counters_of_a_pause_stay_out_of_the_window() {
    for announced in [json!({"pause": "save"}), json!({})] {
        let mut bench = on_gpu_0();
        bench.report(1, 0, 0.0, announced);
        bench.wait(30.0);
        bench.handle(Input::Devices(vec![DeviceSample { ofu: Some(0.0), ..gpu(0, H100) }])).unwrap();
        bench.report(1, 0, 30.0, json!({"paused": {"save": 30}}));
        bench.wait(10.0);
        bench.handle(Input::Devices(vec![DeviceSample { ofu: Some(0.45), ..gpu(0, H100) }])).unwrap();
        bench.report(1, 10, 40.0, json!({"tokens": 80_000}));
        assert_near(bench.window().hardware.ofu, 0.45);
    }
}

#[test]
fn cores_are_joined_by_index_and_sharing_is_flagged() {
    let mut bench = Bench::default();
    bench
        .handle(Input::Devices((0..4).map(|core| DeviceSample { uuid: None, ..gpu(core, "core") }).collect()))
        .unwrap();
    for (rank, device) in [json!({"index": 0, "count": 2}), json!({"index": 1}), json!({"index": 2})].iter().enumerate()
    {
        bench.start(json!({"rank": rank, "world_size": 3, "device": device}));
    }
    assert_eq!([0, 1, 2].map(|rank| bench.rank(rank).shares_device), [true, true, false]);
    assert_eq!(bench.rank(2).device, Some(2));
}

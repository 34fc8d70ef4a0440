use super::*;

fn bf16(table: &PeakTable, name: &str) -> Option<f64> {
    table.find(name)?.peak_tflops.get(&Precision::Bf16).copied()
}

fn custom(entries: &str) -> Result<PeakTable, String> {
    #[derive(Deserialize)]
    struct File {
        devices: Vec<CustomDevice>,
    }
    let file: File = toml::from_str(&format!("devices = [{entries}]")).map_err(|error| error.to_string())?;
    PeakTable::with_custom(&file.devices).map_err(|error| error.to_string())
}

#[test]
fn every_name_and_alias_finds_its_own_device() {
    let table = PeakTable::builtin();
    for device in table.devices() {
        for name in device.names() {
            assert_eq!(table.find(name), Some(device), "{name}");
        }
    }
}

#[test]
fn names_that_contain_each_other_stay_apart() {
    let table = PeakTable::builtin();
    let cases = [
        ("NVIDIA L4", 121.0),
        ("NVIDIA L40", 181.05),
        ("NVIDIA L40S", 362.05),
        ("NVIDIA A10", 125.0),
        ("NVIDIA A10G", 70.0),
        ("NVIDIA H20", 148.0),
        ("NVIDIA H200", 989.4),
        ("NVIDIA H200 NVL", 835.5),
        ("NVIDIA H100 PCIe", 756.0),
        ("NVIDIA B200", 2250.0),
        ("NVIDIA GB200", 2500.0),
        ("NVIDIA H200 PCIe", 835.5),
        ("NVIDIA H20-3e", 148.0),
        ("NVIDIA GB10", 125.0),
        ("NVIDIA A40", 149.7),
        ("NVIDIA RTX A4000", 153.4 / 2.0),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 467.8),
        ("AMD Instinct MI300A", 980.6),
        ("AMD Instinct Mi325X VF", 1307.4),
        ("AMD Instinct MI350X VF", 2300.0),
        ("TPU v5", 459.0),
        ("TPU v5 lite", 197.0),
        ("TPU7x", 2307.0 / 2.0),
        ("GAUDI2", 432.0),
        ("h100-sxm", 989.4),
        (" H100_SXM ", 989.4),
        ("trn2-lnc1", 667.0 / 8.0),
        ("trainium2", 667.0 / 4.0),
    ];
    for (name, tflops) in cases {
        assert_eq!(bf16(&table, name), Some(tflops), "{name}");
    }
}

#[test]
fn relatives_and_slices_of_a_known_device_have_no_peak() {
    let names = [
        "",
        "cpu",
        "NVIDIA H100",
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb",
        "NVIDIA RTX A1000",
        "NVIDIA RTX A400",
        "NVIDIA RTX 4000 SFF Ada Generation",
        "AMD Instinct MI300X partitioned",
        "AMD Instinct MI300X VF partition of 38 CUs",
        "AMD Instinct MI308X",
        "TPU v4 lite",
        "NVIDIA A10M",
        "NVIDIA GeForce RTX 4090 D",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
    ];
    for name in names {
        assert_eq!(PeakTable::builtin().find(name), None, "{name}");
    }
}

#[test]
fn an_unpublished_precision_is_not_guessed() {
    let table = PeakTable::builtin();
    assert_eq!(table.find("a100").unwrap().flops(Precision::Bf16), Some(312e12));
    assert_eq!(table.find("a100").unwrap().flops(Precision::Fp8), None);
    assert_eq!(table.find("Tesla T4").unwrap().flops(Precision::Bf16), None);
}

#[test]
fn ofu_clocks_give_the_bf16_peak() {
    // Streaming multiprocessors, and dense bf16 FLOPs of one per clock.
    let parts = [
        ("H100 SXM", 132.0, 4096.0),
        ("H100 PCIe", 114.0, 4096.0),
        ("H200 NVL", 132.0, 4096.0),
        ("B200", 148.0, 8192.0),
    ];
    for (name, units, per_clock) in parts {
        let device = PeakTable::builtin().find(name).unwrap().clone();
        let flops = units * per_clock * device.ofu_clock_mhz.unwrap() * 1e6;
        assert!((flops / device.flops(Precision::Bf16).unwrap() - 1.0).abs() < 1e-3, "{name}");
    }
}

#[test]
fn an_entry_adds_a_device_or_amends_a_known_one() {
    let entries = r#"{ name = "Acme X1", aliases = ["x1"], peak_tflops = { bfloat16 = 100 } },
                     { name = "h100-sxm", peak_tflops = { bf16 = 900.5 } }"#;
    let table = custom(entries).unwrap();
    assert_eq!(bf16(&table, "X1"), Some(100.0));
    assert_eq!(bf16(&table, "NVIDIA H100 80GB HBM3"), Some(900.5));
    assert_eq!(table.find("h100-sxm").unwrap().peak_tflops[&Precision::Fp8], 1978.9);
}

#[test]
fn a_bad_entry_is_refused_by_name() {
    let cases = [
        (r#"{ name = "x" }"#, "needs a peak"),
        (r#"{ name = " ", peak_tflops = { bf16 = 1 } }"#, "empty"),
        (r#"{ name = "x", peak_tflops = { bf16 = 312e12 } }"#, "peak_tflops.bf16"),
        (r#"{ name = "x", peak_tflops = { bf16 = nan } }"#, "peak_tflops.bf16"),
        (r#"{ name = "x", peak_tflops = { int8 = 1 } }"#, "unknown precision"),
        (r#"{ name = "x", aliases = ["a100"], peak_tflops = { bf16 = 1 } }"#, "already names A100 SXM"),
        (r#"{ name = "b300", ofu_clock_mhz = 1.8 }"#, "ofu_clock_mhz"),
        (r#"{ name = "a100" }, { name = "A100 SXM" }"#, "same device"),
    ];
    for (entries, expected) in cases {
        let error = custom(entries).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_ambiguous_name_lists_the_candidates() {
    let error = PeakTable::builtin().require("h100").unwrap_err().to_string();
    assert!(error.contains("H100 SXM, H100 PCIe, H100 NVL"), "{error}");
}

#[test]
fn precisions_are_read_as_frameworks_spell_them() {
    for (name, precision) in
        [("torch.bfloat16", Precision::Bf16), ("16-mixed", Precision::Fp16), ("FP8", Precision::Fp8)]
    {
        assert_eq!(name.parse::<Precision>().unwrap(), precision);
    }
    assert!("int8".parse::<Precision>().is_err());
}

//! Runs each fuzz target over its seeds, and writes those into the folder `MFUD_TEST_SEEDS` if that is set.

mod seeds;

use std::path::PathBuf;
use std::{env, fs};

use mfud::fuzzing;

/// Seeds that lead to no figure have rotted. One in twenty may, since the data holds configs that are to be refused.
fn run(name: &str, target: fn(&[u8]) -> bool, seeds: Vec<String>) {
    assert!(!seeds.is_empty());
    if let Some(folder) = env::var_os("MFUD_TEST_SEEDS").map(|folder| PathBuf::from(folder).join(name)) {
        fs::create_dir_all(&folder).expect("the folder can be made");
        for (index, seed) in seeds.iter().enumerate() {
            fs::write(folder.join(format!("seed-{index}")), seed).expect("the folder takes files");
        }
    }
    let barren: Vec<_> = seeds.iter().filter(|seed| !target(seed.as_bytes())).collect();
    assert!(barren.len() <= seeds.len() / 20, "no figure came of {} seeds, such as:\n{}", barren.len(), barren[0]);
}

#[test]
fn protocol() {
    run("protocol", fuzzing::protocol, seeds::conversations());
}

#[test]
fn model() {
    run("model", fuzzing::model, seeds::configs());
}

#[test]
fn neuron() {
    run("neuron", fuzzing::neuron, seeds::files("neuron", "jsonl"));
}

#[test]
fn log() {
    run("log", fuzzing::log, seeds::logs());
}

#[test]
fn journal() {
    run("journal", fuzzing::journal, seeds::journals());
}

#[test]
fn operators() {
    run("operators", fuzzing::operators, seeds::recordings());
}

#[test]
fn kernels() {
    run("kernels", fuzzing::kernels, seeds::traces());
}

//! AMD GPUs, through the text files that the kernel's amdgpu driver keeps in sysfs.
//!
//! AMD's own library reads the same files. It comes with ROCm and not with the driver, and its ABI changes often.

mod card;
mod model;

use std::path::Path;
use std::time::Instant;

use super::Problem;
use super::board::Round;
use super::sampler::{Sampler, Stopped};
use card::Card;

const MAX_GPUS: usize = 256;

pub fn sample(sampler: &Sampler, sysfs: &Path) -> Result<(), Stopped> {
    // Every GPU that was ever seen, so that indices hold and a lost GPU is shown as lost.
    let mut cards: Vec<Card> = Vec::new();
    loop {
        let began = Instant::now();
        for found in discover(sysfs) {
            if let Some(known) = cards.iter_mut().find(|known| known.address == found.address) {
                // Card numbers change when the driver is reloaded.
                known.folder = found.folder;
            } else if cards.len() < MAX_GPUS {
                cards.push(found);
            }
        }
        if cards.is_empty() {
            // The driver may yet be loaded.
            sampler.withdraw();
        } else {
            sampler.post(read_all(&mut cards, sysfs, sampler), began);
        }
        sampler.sleep_until(began + sampler.period)?;
    }
}

/// The GPUs that training may use, by PCI address. One that only drives a screen is left out, since a rank that names
/// no device gets a peak only where all the node's devices are alike.
fn discover(sysfs: &Path) -> Vec<Card> {
    let entries = std::fs::read_dir(sysfs.join("class/drm")).into_iter().flatten().flatten();
    let entries = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("card"));
    let mut cards: Vec<_> = entries.filter_map(|entry| Card::at(entry.path().join("device"))).collect();
    let has_better = cards.iter().any(Card::is_instinct) || sysfs.join("bus/pci/drivers/nvidia").exists();
    cards.retain(|card| card.is_instinct() || (!has_better && card.is_discrete()));
    cards.sort_by(|a, b| a.address.cmp(&b.address));
    cards
}

fn read_all(cards: &mut [Card], sysfs: &Path, sampler: &Sampler) -> Round {
    // Only AMD's own build of the driver has a version.
    let driver = card::text(&sysfs.join("module/amdgpu/version"));
    let devices: Vec<_> =
        (0..).zip(cards).map(|(index, card)| card.read(index, driver.clone(), sampler.max_age())).collect();
    let lost = devices.iter().find(|device| !device.up);
    let problem = lost.map(|device| Problem::GpuLost(device.index, "its files in sysfs are gone".into()));
    Round { devices, problem, ..Round::default() }
}

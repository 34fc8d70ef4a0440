//! Free space of folders. It has a thread of its own, because a network file system can hang like a driver.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Instant;

use nix::sys::statvfs::statvfs;

use super::Problem;
use super::board::Round;
use super::reading::Disk;
use super::sampler::{Sampler, Stopped};
use crate::text::Printable;

const NEURON_CACHE: &str = "/var/tmp/neuron-compile-cache";

pub fn sample(sampler: &Sampler, chosen: &[PathBuf]) -> Result<(), Stopped> {
    // Two folders with one label would be one series twice, for which Prometheus refuses the scrape.
    let mut labels = BTreeSet::new();
    let chosen: Vec<_> = chosen.iter().filter(|folder| labels.insert(folder.to_string_lossy())).collect();
    let cache = neuron_cache();
    loop {
        let began = Instant::now();
        if !chosen.is_empty() {
            sampler.post(read_all(&chosen), began);
        } else if cache.is_dir() {
            sampler.post(read_all(&[&cache]), began);
        } else {
            // The first compilation may yet create it.
            sampler.withdraw();
        }
        sampler.sleep_until(began + sampler.period)?;
    }
}

/// A cache in S3 gives a path that does not exist, and so is not watched.
fn neuron_cache() -> PathBuf {
    let configured = std::env::var("NEURON_COMPILE_CACHE_URL").ok().filter(|url| !url.is_empty());
    configured.as_deref().unwrap_or(NEURON_CACHE).trim_start_matches("file://").into()
}

fn read_all(folders: &[&PathBuf]) -> Round {
    let mut round = Round::default();
    for folder in folders {
        match read(folder) {
            Ok(disk) => round.disks.push(disk),
            Err(error) => {
                let problem = format!("{}: {}", Printable(&folder.to_string_lossy()), error.desc());
                round.problem.get_or_insert(Problem::Folder(problem));
            }
        }
    }
    round
}

fn read(folder: &Path) -> nix::Result<Disk> {
    let stats = statvfs(folder)?;
    let block = stats.fragment_size() as f64;
    Ok(Disk {
        folder: folder.to_string_lossy().into_owned(),
        free_bytes: stats.blocks_available() as f64 * block,
        size_bytes: stats.blocks() as f64 * block,
    })
}

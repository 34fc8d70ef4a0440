//! Finds and opens the traces that the arguments name.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use crate::text::Printable;
use crate::trace::kernels::{self, Options, Profile};

/// Enough for a folder of runs with a folder for each step, and an end to links that go in a circle.
const MAX_DEPTH: usize = 3;

pub fn profile(paths: &[PathBuf], options: &Options) -> anyhow::Result<Profile> {
    let mut files = Vec::new();
    for path in paths {
        let shown = Printable(&path.to_string_lossy()).to_string();
        let found = if path.is_dir() { traces_in(path, MAX_DEPTH).context(shown.clone())? } else { vec![path.clone()] };
        ensure!(!found.is_empty(), "{shown}: the folder has no file whose name ends in .json or .json.gz");
        files.extend(found);
    }
    let mut seen = HashSet::new();
    files.retain(|file| seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())));
    Ok(kernels::profile(files.iter().map(|file| (file.display().to_string(), open(file))), options)?)
}

fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) })
}

/// In the order of their names, shorter ones first, which puts `rank2` before `rank10`.
fn traces_in(folder: &Path, depth: usize) -> io::Result<Vec<PathBuf>> {
    let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    let mut traces = Vec::new();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        match path.is_dir() {
            _ if name.starts_with('.') => {}
            true if depth > 1 => traces.extend(traces_in(&path, depth - 1)?),
            false if name.ends_with(".json") || name.ends_with(".json.gz") => traces.push(path),
            _ => {}
        }
    }
    Ok(traces)
}

//! `--model` as the daemon sees it: a file that may change, or that the trainer has yet to write.

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::Value;

use crate::model::presets;
use crate::model_source;

const IN_A_FOLDER: [&str; 2] = ["config.json", "adapter_config.json"];

/// `None` where no model is named, or where it is not there yet.
pub fn read(spec: Option<&str>) -> anyhow::Result<Option<Value>> {
    let is_there = |spec: &&str| {
        !is_path(spec) || presets::config(spec).is_ok() || files(spec).iter().any(|file| is_written(file))
    };
    spec.filter(is_there).map(model_source::load).transpose().context("--model")
}

/// The files that may hold the model. A preset or a Hub id has none.
pub fn files(spec: &str) -> Vec<PathBuf> {
    let path = Path::new(spec);
    let all = IN_A_FOLDER.iter().map(|name| path.join(name)).chain([path.to_owned()]);
    if is_path(spec) { all.collect() } else { Vec::new() }
}

/// A bare word that names nothing is more likely a misspelt preset than a file to wait for.
fn is_path(spec: &str) -> bool {
    let path = Path::new(spec);
    let is_local = path.exists() || path.parent().is_some_and(Path::is_dir) || path.is_absolute();
    is_local || spec.starts_with('.') || spec.ends_with(".json") || spec.ends_with('/')
}

/// An empty file has only just been created. One that cannot be looked at is read, to learn why.
fn is_written(file: &Path) -> bool {
    match file.metadata() {
        Ok(found) => !found.is_dir() && (found.len() > 0 || !found.is_file()),
        Err(error) => error.kind() == std::io::ErrorKind::PermissionDenied,
    }
}

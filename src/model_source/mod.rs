//! Finds the model that a user names on the command line. A rank's request never comes here.

mod cache;
mod content;
mod huggingface;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::model::{ADAPTER_KEY, presets};
use crate::text::{Printable, closest, shortened};
pub use content::parse;

pub const DEFAULT_LORA_TARGETS: &str = "q_proj,v_proj";
const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";
const MAX_BYTES: u64 = 4 << 20;

/// A model's file.
struct Found {
    path: PathBuf,
    /// A download that the cache did not take. Then `path` only names it.
    unsaved: Option<Vec<u8>>,
}

impl Found {
    fn on_disk(path: PathBuf) -> Self {
        Self { path, unsaved: None }
    }

    fn config_beside(&self) -> Option<Self> {
        let path = self.path.with_file_name(CONFIG);
        (self.unsaved.is_none() && path.is_file() && path != self.path).then(|| Self::on_disk(path))
    }
}

/// A file, a folder, a preset or a Hub id, as the value that `Model::from_value` takes.
pub fn load(spec: &str) -> Result<Value> {
    let Some(found) = locate(spec)? else { return Ok(spec.into()) };
    let (value, path) = (read(&found)?, &found.path);
    if value.get("peft_type").is_none() && !path.ends_with(ADAPTER_CONFIG) {
        return Ok(value);
    }
    let mut config =
        base_of(&value, &found).with_context(|| format!("cannot find the base of the adapter {}", shown(path)))?;
    config[ADAPTER_KEY] = value;
    Ok(config)
}

/// The file that `spec` stands for, or none for a preset. A path that exists comes first, as in transformers.
fn locate(spec: &str) -> Result<Option<Found>> {
    let path = Path::new(spec);
    let in_folder = [ADAPTER_CONFIG, CONFIG].iter().map(|name| path.join(name)).find(|file| file.is_file());
    if path.is_dir() && in_folder.is_some() {
        return Ok(in_folder.map(Found::on_disk));
    }
    if path.exists() && !path.is_dir() {
        return Ok(Some(Found::on_disk(path.into())));
    }
    if presets::config(spec).is_ok() {
        return Ok(None);
    }
    ensure!(!path.is_dir(), "the folder {} has no {CONFIG} or {ADAPTER_CONFIG}", shown(path));
    let presets = presets::names();
    let hint = match closest(spec, presets.iter().map(String::as_str)) {
        Some(near) => format!("did you mean `{near}`?"),
        None => "`mfud flops --list` shows them".into(),
    };
    let problem = format!("`{}` is not a file, a folder or a preset ({hint})", shown(path));
    // A mistyped path is not sent to the Hub.
    let is_local = spec.ends_with(".json") || path.parent().is_some_and(Path::is_dir);
    match huggingface::Id::parse(spec) {
        Some(id) if !is_local => id.fetch_first(&[CONFIG, ADAPTER_CONFIG]).map(Some).context(problem),
        _ => bail!(problem),
    }
}

/// The config beside the adapter's, else that of the model that it names.
fn base_of(adapter: &Value, found: &Found) -> Result<Value> {
    if let Some(beside) = found.config_beside() {
        return read(&beside);
    }
    let name = adapter["base_model_name_or_path"].as_str().filter(|name| !name.is_empty());
    let name =
        name.with_context(|| format!("`base_model_name_or_path` is not set; put the base's {CONFIG} beside it"))?;
    let Some(base) = locate(name)? else { return Ok(presets::config(name)?) };
    if !base.path.ends_with(ADAPTER_CONFIG) {
        return read(&base);
    }
    read(&base.config_beside().with_context(|| format!("{} has no {CONFIG} beside it", shown(&base.path)))?)
}

fn read(Found { path, unsaved }: &Found) -> Result<Value> {
    let mut bytes = unsaved.clone().unwrap_or_default();
    if unsaved.is_none() {
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        read.with_context(|| format!("cannot read {}", shown(path)))?;
    }
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "{} is over 4 MiB; give the model's {CONFIG}, not its weights",
        shown(path)
    );
    let value = parse(&bytes).with_context(|| format!("{} is not JSON", shown(path)))?;
    ensure!(value.is_object(), "{} must hold a JSON object, such as a model's {CONFIG}", shown(path));
    Ok(value)
}

fn shown(path: &Path) -> String {
    Printable(&shortened(&path.to_string_lossy(), 300)).to_string()
}

/// `--lora-rank` and `--lora-targets`, as PEFT would write them.
pub fn lora<T: From<Value>>(rank: u64, targets: &str) -> T {
    let names: Vec<_> = targets.split(',').map(str::trim).collect();
    json!({"r": rank, "target_modules": if names == ["all-linear"] { json!("all-linear") } else { json!(names) }})
        .into()
}

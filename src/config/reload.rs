//! Applies edits of the config file and the model file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use serde_json::Value;
use tracing::{info, warn};

use super::layers::{Layer, Values, flag_names, key_name};
use super::watch::Watch;
use super::{Config, Flags, Options, model};
use crate::hub::{Hub, Service};
use crate::ledger::{Input, Settings};
use crate::text::Printable;

const POLL: Duration = Duration::from_secs(5);
/// In `mfud_source_up`: 0 while the files say something that was refused.
const SOURCE: &str = "config";

type Adopt = fn(&mut Options, &Options);

/// The flags that a running daemon can change, besides `[[peaks]]`.
pub const LIVE: [(&str, Adopt); 6] = [
    ("model", |to, from| to.model.clone_from(&from.model)),
    ("peak-tflops", |to, from| to.peak_tflops = from.peak_tflops),
    ("expect-mfu", |to, from| to.expect_mfu = from.expect_mfu),
    ("accept-after", |to, from| to.accept_after = from.accept_after),
    ("stall-after", |to, from| to.stall_after = from.stall_after),
    ("linger", |to, from| to.linger = from.linger),
];

pub fn start(flags: &Flags, config: &Config, hub: &Hub) -> anyhow::Result<Option<Service>> {
    config.warnings().iter().for_each(|warning| warn!("{warning}"));
    let reloader = Reloader {
        flags: flags.clone(),
        hub: hub.clone(),
        at_start: config.values.clone(),
        settings: config.ledger_settings()?,
        wanted_model: config.options.model.clone(),
        config: config.clone(),
        complaint: None,
    };
    if !reloader.files().is_empty() {
        hub.health().set_source(SOURCE, true);
        std::thread::Builder::new().name("reload".into()).spawn(|| reloader.run())?;
    }
    // There is nothing to flush, so the thread just ends with the process.
    Ok(None)
}

struct Reloader {
    flags: Flags,
    hub: Hub,
    at_start: Values,
    /// The last valid configuration. Its options keep what the command changed after loading them.
    config: Config,
    /// What the ledger has.
    settings: Settings,
    /// The model that the config file names, also while that edit is refused because the model is not there.
    wanted_model: Option<String>,
    complaint: Option<String>,
}

impl Reloader {
    fn run(mut self) {
        let mut watch = Watch::new(POLL);
        loop {
            watch.changed(&self.files());
            let complaint = self.reload().err().map(|error| format!("{error:#}"));
            self.hub.health().set_source(SOURCE, complaint.is_none());
            match &complaint {
                _ if complaint == self.complaint => {}
                Some(complaint) => warn!("keeping the old settings: {}", Printable(complaint)),
                None => info!("the settings are valid again"),
            }
            self.complaint = complaint;
        }
    }

    fn files(&self) -> Vec<PathBuf> {
        let config = self.config.file.iter().filter(|file| is_rereadable(file)).cloned();
        config.chain(self.wanted_model.as_deref().map(model_files).unwrap_or_default()).collect()
    }

    /// Applies all that the files say now, or nothing.
    fn reload(&mut self) -> anyhow::Result<()> {
        let config = self.edited_config()?;
        self.wanted_model.clone_from(&config.options.model);
        let settings = config.ledger_settings_with(self.model_of(&config)?);
        if settings != self.settings {
            self.hub.submit(&Input::Settings(Box::new(settings.clone())))?;
            info!("reloaded: {}", differences(&self.settings, &settings).join(", "));
        }
        self.explain_what_waits(&config);
        (self.config, self.settings) = (config, settings);
        Ok(())
    }

    /// The layers as they are now. Only an option whose text changed is taken over, so a command's defaults stay.
    fn edited_config(&self) -> anyhow::Result<Config> {
        if !self.config.file.as_deref().is_some_and(is_rereadable) {
            return Ok(self.config.clone());
        }
        let fresh = self.flags.load()?;
        let mut options = self.config.options.clone();
        for (_, adopt) in LIVE.iter().filter(|(flag, _)| differs(flag, &self.config.values, &fresh.values)) {
            adopt(&mut options, &fresh.options);
        }
        Ok(Config { options, ..fresh })
    }

    fn model_of(&self, config: &Config) -> anyhow::Result<Option<Value>> {
        let Some(spec) = config.options.model.as_deref() else { return Ok(None) };
        if config.options.model == self.config.options.model && model_files(spec).is_empty() {
            return Ok(self.settings.model.clone());
        }
        let model = model::read(Some(spec))?;
        let was_moved = config.options.model != self.config.options.model && self.settings.model.is_some();
        ensure!(model.is_some() || !was_moved, "`model`: {spec} is not there; the edit applies when it is");
        // A model file that is deleted, as old checkpoints are, still describes the run.
        Ok(model.or_else(|| self.settings.model.clone()))
    }

    fn explain_what_waits(&self, edited: &Config) {
        for flag in flag_names().iter().filter(|flag| differs(flag, &self.config.in_file, &edited.in_file)) {
            let key = key_name(flag);
            match edited.values.get(flag).map(|setting| setting.layer) {
                Some(winner @ (Layer::Flag | Layer::Variable)) => {
                    warn!("the edit of `{key}` has no effect: {} wins over the file", winner.place_of(flag));
                }
                _ if LIVE.iter().any(|(live, _)| live == flag) || !differs(flag, &self.at_start, &edited.values) => {}
                _ => warn!("the edit of `{key}` needs a restart"),
            }
        }
        if ofu_clocks(&self.config) != ofu_clocks(edited) {
            warn!("the edit of `ofu_clock_mhz` needs a restart");
        }
    }
}

/// A pipe, such as a shell's `<(…)`, can be read only once.
fn is_rereadable(file: &Path) -> bool {
    file.metadata().map_or(true, |found| found.is_file() || found.is_dir())
}

fn model_files(spec: &str) -> Vec<PathBuf> {
    if is_rereadable(Path::new(spec)) { model::files(spec) } else { Vec::new() }
}

/// The one part of `[[peaks]]` that the samplers read, which they do once.
fn ofu_clocks(config: &Config) -> Vec<[Value; 2]> {
    let devices = config.peaks.iter().filter_map(|device| serde_json::to_value(device).ok());
    let clocks = devices.map(|mut device| ["name", "ofu_clock_mhz"].map(|key| device[key].take()));
    clocks.filter(|[_, clock]| !clock.is_null()).collect()
}

fn differs(flag: &str, old: &Values, new: &Values) -> bool {
    old.get(flag).map(|setting| &setting.texts) != new.get(flag).map(|setting| &setting.texts)
}

/// The names of the settings that differ.
fn differences(old: &Settings, new: &Settings) -> Vec<String> {
    let [old, new] = [old, new].map(|settings| serde_json::to_value(settings).unwrap_or_default());
    let names = new.as_object().into_iter().flat_map(|settings| settings.keys());
    names.filter(|name| old[name] != new[name]).map(|name| format!("`{name}`")).collect()
}

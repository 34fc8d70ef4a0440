//! The daemon's settings. Each is declared once, as a flag; its `MFUD_*` variable and its TOML key follow from that.

mod file;
mod layers;
mod model;
#[cfg(test)]
mod reference;
pub mod reload;
mod watch;

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

pub use layers::Flags;
use serde::Serialize;
use serde_json::Value;

use crate::peak::CustomDevice;
use crate::protocol::limits::parse_tflops;
use crate::text::Printable;
use crate::text::units::parse_share;
use crate::{export, hardware, journal, ledger, logs};

pub const DEFAULT_LISTEN: &str = "127.0.0.1:9638";

#[derive(clap::Args, Clone, Debug, PartialEq)]
#[group(id = "daemon")]
pub struct Options {
    /// The socket that ranks report to [default: /run/mfud/mfud.sock where that folder exists, else /tmp/mfud-UID/mfud.sock]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,

    /// Who may report: the socket's permissions, in octal
    #[arg(long, value_name = "MODE", default_value = "0660", value_parser = parse_mode)]
    pub socket_mode: u32,

    /// Where to serve /metrics, the API and the status page
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_LISTEN, value_parser = parse_address)]
    pub listen: SocketAddr,

    /// The model of ranks that name none: a config file, a folder, a preset or a Hub id
    #[arg(long)]
    pub model: Option<String>,

    /// The peak of one device, for ranks that declare none
    #[arg(long, value_name = "TFLOPS", value_parser = parse_tflops)]
    pub peak_tflops: Option<f64>,

    /// The MFU that runs should reach, as 40% or 0.4, in place of a learnt baseline
    #[arg(long, value_name = "MFU", value_parser = parse_share)]
    pub expect_mfu: Option<f64>,

    /// After this much training time in a regression, take its level as the baseline; 0s is never
    #[arg(long, value_name = "DURATION", default_value = "6h", value_parser = humantime::parse_duration)]
    pub accept_after: Duration,

    /// How long a training rank may be silent before it counts as stalled
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = humantime::parse_duration)]
    pub stall_after: Duration,

    /// How long the series of an ended run stay
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = humantime::parse_duration)]
    pub linger: Duration,

    /// After SIGTERM, wait at most this long for a last scrape
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
    pub drain: Duration,

    /// The least severe lines to log: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: tracing::Level,

    #[command(flatten)]
    pub hardware: hardware::Options,

    #[command(flatten)]
    pub journal: journal::Options,

    #[command(flatten)]
    pub logs: logs::Options,

    #[command(flatten)]
    pub wandb: export::wandb::Options,

    /// Write the Python client into this folder first, so that PYTHONPATH=DIR instruments a training script
    #[arg(long, value_name = "DIR", help_heading = "Unchanged training images")]
    pub install_client: Option<PathBuf>,
}

/// The settings in force, from all their layers.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub options: Options,
    pub peaks: Vec<CustomDevice>,
    /// The config file, if there is one.
    pub file: Option<PathBuf>,
    values: layers::Values,
    /// What the file says, also where another layer wins.
    in_file: layers::Values,
    /// `--model` as it was first read, which is what a reload compares with.
    model: OnceLock<Option<Value>>,
}

/// A setting that is set, as `mfud serve --check` shows it.
#[derive(Serialize)]
pub struct Shown {
    pub key: String,
    pub values: Vec<String>,
    pub from: String,
}

impl Config {
    /// Whether a flag, a variable or the file sets `flag`, such as `listen`.
    pub fn is_set(&self, flag: &str) -> bool {
        self.values.contains_key(flag)
    }

    /// The part of the settings that enters figures. The first call reads `--model`, which may be yet to be written.
    pub fn ledger_settings(&self) -> anyhow::Result<ledger::Settings> {
        let model = match self.model.get() {
            Some(model) => model.clone(),
            None => model::read(self.options.model.as_deref())?,
        };
        Ok(self.ledger_settings_with(self.model.get_or_init(|| model).clone()))
    }

    fn ledger_settings_with(&self, model: Option<Value>) -> ledger::Settings {
        let options = &self.options;
        ledger::Settings {
            model,
            peak_tflops: options.peak_tflops,
            peaks: self.peaks.clone(),
            expect_mfu: options.expect_mfu,
            accept_after: Some(options.accept_after.as_secs_f64()).filter(|&seconds| seconds > 0.0),
            stall_after: options.stall_after.as_secs_f64(),
            linger: options.linger.as_secs_f64(),
        }
    }

    pub fn shown(&self) -> impl Iterator<Item = Shown> {
        self.values.iter().map(|(flag, setting)| Shown {
            key: layers::key_name(flag),
            values: setting.texts.iter().map(|text| text.to_string_lossy().into_owned()).collect(),
            from: setting.layer.place_of(flag),
        })
    }

    /// What is allowed, but may not be what the user meant.
    pub fn warnings(&self) -> Vec<String> {
        let awaited = self.options.model.as_deref().filter(|_| self.model.get() == Some(&None));
        let awaited =
            awaited.map(|spec| format!("--model {} is not there yet; it is read when it is", Printable(spec)));
        layers::misspelt_variables().into_iter().chain(awaited).collect()
    }
}

/// The `[[peaks]]` of a config file.
pub fn custom_devices(path: &Path) -> anyhow::Result<Vec<CustomDevice>> {
    Ok(file::read(path)?.peaks)
}

fn parse_mode(text: &str) -> Result<u32, String> {
    let mode = u32::from_str_radix(text.trim_start_matches("0o"), 8).ok().filter(|mode| *mode <= 0o777);
    mode.ok_or_else(|| "expected permissions in octal, such as 0660".into())
}

/// `HOST:PORT`, or `:PORT` for every interface.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.to_owned() };
    let found =
        text.to_socket_addrs().map_err(|error| format!("{error}; expected HOST:PORT, such as {DEFAULT_LISTEN}"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "the host has no address".into())
}

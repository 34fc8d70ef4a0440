//! Flags win over `MFUD_*` variables, which win over the config file.
//!
//! Each layer gives text under a flag's name, and clap parses the winners, so a value means the same in every layer.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::anyhow;
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

use super::{Config, Options, file};
use crate::text::Printable;

/// Each setting that is set, under its flag's name.
pub type Values = BTreeMap<String, Setting>;

#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    /// One for each time that the flag would be given.
    pub texts: Vec<OsString>,
    pub layer: Layer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layer {
    Flag,
    Variable,
    File { line: usize },
}

impl Layer {
    /// Where a user finds what this layer says of `flag`.
    pub fn place_of(self, flag: &str) -> String {
        match self {
            Layer::Flag => format!("--{flag}"),
            Layer::Variable => variable_name(flag),
            Layer::File { line } => format!("line {line}"),
        }
    }
}

/// The daemon's flags as they were typed, for a command to flatten into its own.
#[derive(Clone, Debug, Default)]
pub struct Flags {
    values: Values,
    config: Option<PathBuf>,
}

impl Flags {
    /// The config file that `--config` or `MFUD_CONFIG` names.
    pub fn file(&self) -> Option<PathBuf> {
        self.config.clone().or_else(|| variable("config").map(PathBuf::from))
    }

    /// Reads the environment and the config file as they are now.
    pub fn load(&self) -> anyhow::Result<Config> {
        let path = self.file();
        let file = path.as_deref().map(file::read).transpose()?.unwrap_or_default();
        let variables = flag_names().iter().filter_map(|flag| {
            variable(flag).map(|text| (flag.clone(), Setting { texts: vec![text], layer: Layer::Variable }))
        });
        let values: Values = file.values.clone().into_iter().chain(variables).chain(self.values.clone()).collect();
        let options = parse(&values).map_err(|error| self.explain(&error, &values))?;
        Ok(Config { options, peaks: file.peaks, file: path, values, in_file: file.values, model: OnceLock::new() })
    }

    /// clap's complaint about a value, with the place that the value came from.
    fn explain(&self, error: &clap::Error, values: &Values) -> anyhow::Error {
        let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
        let usage = context(ContextKind::InvalidArg);
        let flag = usage.trim_start_matches('-').split(' ').next().unwrap_or_default();
        let text = error.to_string();
        let complaint = match error.kind() {
            ErrorKind::ArgumentConflict if context(ContextKind::PriorArg) == usage => {
                format!("`{}` takes one value, not a list", key_name(flag))
            }
            _ => text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ").replace("\n ", ""),
        };
        let complaint = Printable(complaint.trim_end());
        match (values.get(flag).map(|setting| setting.layer), self.file()) {
            (Some(Layer::File { line }), Some(path)) => {
                let complaint = complaint.to_string().replace(&format!("'{usage}'"), &format!("`{}`", key_name(flag)));
                anyhow!("config file {}: line {line}: {complaint}", path.display())
            }
            (Some(layer), _) => anyhow!("{}: {complaint}", layer.place_of(flag)),
            (None, _) => anyhow!("{complaint}"),
        }
    }
}

pub fn command() -> Command {
    Options::augment_args(Command::new("mfud").no_binary_name(true))
}

pub fn flag_names() -> &'static [String] {
    static NAMES: OnceLock<Vec<String>> = OnceLock::new();
    NAMES.get_or_init(|| command().get_arguments().filter_map(Arg::get_long).map(String::from).collect())
}

pub fn key_name(flag: &str) -> String {
    flag.replace('-', "_")
}

pub fn variable_name(flag: &str) -> String {
    format!("MFUD_{}", key_name(flag).to_uppercase())
}

/// An empty variable counts as unset, as manifests and shells often leave them.
fn variable(flag: &str) -> Option<OsString> {
    std::env::var_os(variable_name(flag)).filter(|value| !value.is_empty())
}

/// Warnings of variables that are one slip away from a setting's. They cannot be errors: the client has its own.
pub fn misspelt_variables() -> Vec<String> {
    let known: Vec<_> = flag_names().iter().map(String::as_str).chain(["config"]).map(variable_name).collect();
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let strangers = names.filter(|name| name.starts_with("MFUD_") && !known.contains(name));
    let warning = |name: String| {
        let meant = known.iter().find(|meant| strsim::damerau_levenshtein(&name, meant) == 1)?;
        Some(format!("the variable {} is ignored; did you mean {meant}?", Printable(&name)))
    };
    strangers.filter_map(warning).collect()
}

fn parse(values: &Values) -> Result<Options, clap::Error> {
    let command = command();
    let mut arguments = Vec::new();
    for arg in command.get_arguments() {
        let Some((flag, setting)) = arg.get_long().and_then(|flag| values.get_key_value(flag)) else { continue };
        arguments.extend(setting.texts.iter().filter_map(|text| argument(flag, text, arg)));
    }
    Options::from_arg_matches(&command.try_get_matches_from(arguments)?)
}

/// What would be typed to give a flag this text. A switch is given bare, or left out.
fn argument(flag: &str, text: &OsString, arg: &Arg) -> Option<OsString> {
    match (arg.get_action().takes_values(), text.to_str()) {
        (false, Some("true" | "1")) => Some(format!("--{flag}").into()),
        (false, Some("false" | "0")) => None,
        _ => Some([format!("--{flag}=").as_ref(), text.as_os_str()].into_iter().collect()),
    }
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        let config = Arg::new("config").long("config").value_name("FILE").value_parser(clap::value_parser!(PathBuf));
        let command = command.arg(config.help("A TOML file whose keys are these flags; MFUD_* variables win over it"));
        let about = command.get_about().cloned().unwrap_or_default();
        Options::augment_args(command).about(about).next_help_heading(None)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let typed = |arg: &Arg| {
            let id = arg.get_id().as_str();
            let raw = matches.get_raw(id).filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine))?;
            Some((arg.get_long()?.to_owned(), Setting { texts: raw.map(OsString::from).collect(), layer: Layer::Flag }))
        };
        Ok(Flags {
            values: command().get_arguments().filter_map(typed).collect(),
            config: matches.get_one("config").cloned(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

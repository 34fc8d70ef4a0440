//! Flags win over `MFUD_*` variables, which win over the config file.
//!
//! Each layer gives text under a flag's name, and clap parses the winners, so a value means the same in every layer.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::anyhow;
use clap::error::ContextKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

use super::{Config, Options, file};

/// The text of each setting that is set, under its flag's name.
pub type Values = BTreeMap<String, Vec<OsString>>;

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
        let variables = flag_names().into_iter().filter_map(|flag| variable(&flag).map(|value| (flag, vec![value])));
        let values: Values = file.values.into_iter().chain(variables).chain(self.values.clone()).collect();
        let options = parse(&values).map_err(|error| self.explain(&error))?;
        Ok(Config { options, peaks: file.peaks, file: path, values })
    }

    /// clap's complaint about a value, with the layer that the value came from.
    fn explain(&self, error: &clap::Error) -> anyhow::Error {
        let text = error.to_string();
        let complaint = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ").trim_end();
        let usage = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        let flag = usage.trim_start_matches('-').split(' ').next().unwrap_or_default();
        match self.file() {
            _ if variable(flag).is_some() => anyhow!("{}: {complaint}", variable_name(flag)),
            Some(path) => anyhow!("{}: {complaint}", path.display()),
            None => anyhow!("{complaint}"),
        }
    }
}

fn command() -> Command {
    Options::augment_args(Command::new("mfud").no_binary_name(true))
}

pub fn flag_names() -> Vec<String> {
    command().get_arguments().filter_map(Arg::get_long).map(String::from).collect()
}

fn variable_name(flag: &str) -> String {
    format!("MFUD_{}", flag.to_uppercase().replace('-', "_"))
}

/// An empty variable counts as unset, as manifests and shells often leave them.
fn variable(flag: &str) -> Option<OsString> {
    std::env::var_os(variable_name(flag)).filter(|value| !value.is_empty())
}

fn parse(values: &Values) -> Result<Options, clap::Error> {
    let arguments = values.iter().flat_map(|(flag, values)| {
        values.iter().map(move |value| {
            let mut argument = OsString::from(format!("--{flag}="));
            argument.push(value);
            argument
        })
    });
    Options::from_arg_matches(&command().try_get_matches_from(arguments)?)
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
            Some((arg.get_long()?.to_owned(), raw.map(OsString::from).collect()))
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

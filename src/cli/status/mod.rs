//! `mfud status`: the status page, for a terminal.

mod display;

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Context, bail};
use serde_json::Value;

use super::query::{RUNS_PATH, ask, stranger};
use crate::config::{self, Flags};
use crate::page::OVERVIEW_PATH;
use crate::page::overview::Overview;
use crate::text::{Printable, closest};

/// Show what a running daemon sees: its runs, their MFU and regressions, ranks and devices
#[derive(clap::Args)]
pub struct Args {
    /// The daemon's address [default: MFUD_LISTEN, else that of MFUD_CONFIG's file, else 127.0.0.1:9638]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    listen: Option<SocketAddr>,

    /// The run to show in full [default: the first that goes on]
    #[arg(long, value_name = "NAME")]
    run: Option<String>,

    /// Give each figure's formula and inputs
    #[arg(long)]
    explain: bool,

    /// List every rank, device and regression, however many there are
    #[arg(long)]
    all: bool,

    /// Print the JSON of /api/v1/runs
    #[arg(long, conflicts_with_all = ["explain", "all"])]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let address = match args.listen {
        Some(address) => address,
        None => Flags::default().load()?.options.listen,
    };
    let chosen = args.run.as_deref();
    if args.json {
        let mut status: Value = ask(address, RUNS_PATH, None)?;
        let runs = status.get_mut("runs").and_then(Value::as_array_mut).with_context(|| stranger(address))?;
        require(chosen, runs.iter().filter_map(|run| run["run"].as_str()).collect())?;
        runs.retain(|run| chosen.is_none_or(|name| run["run"] == name));
        println!("{status:#}");
    } else {
        let overview: Overview = ask(address, OVERVIEW_PATH, chosen)?;
        require(chosen, overview.runs.iter().map(|entry| entry.run.as_str()).collect())?;
        print!("{}", display::Style { explain: args.explain, all: args.all }.overview(&overview));
    }
    Ok(ExitCode::SUCCESS)
}

/// Also takes the page's URL, as the daemon logs it.
fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let address = text.strip_prefix("http://").and_then(|url| url.split('/').next());
    config::parse_address(address.unwrap_or(text))
}

fn require(chosen: Option<&str>, runs: Vec<&str>) -> anyhow::Result<()> {
    let Some(name) = chosen.filter(|name| !runs.contains(name)) else { return Ok(()) };
    let advice = match closest(name, runs) {
        Some(similar) => format!("did you mean `{}`?", Printable(similar)),
        None => "leave out --run to list its runs".into(),
    };
    bail!("the daemon has no run `{}`; {advice}", Printable(name))
}

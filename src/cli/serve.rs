//! `mfud serve`: the daemon.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::ExitCode;

use serde_json::json;

use crate::config::{Config, Flags};
use crate::daemon::{self, Daemon, Job, StopSignals};
use crate::export::{otlp, wandb};
use crate::ledger::{Input, Ledger};
use crate::text::Printable;

/// Run the daemon: take ranks' reports, sample the devices, and export MFU
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,

    /// Check the settings, show where each comes from, and start nothing
    #[arg(long)]
    check: bool,

    /// With --check, print JSON
    #[arg(long, requires = "check")]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.flags.load()?;
    if args.check {
        return check(&config, args.json).map(|()| ExitCode::SUCCESS);
    }
    daemon::block_on(async {
        let mut signals = StopSignals::listen()?;
        let daemon = Daemon::start(&args.flags, &config).await?;
        let for_a_log = ["flops-per-token", "seq-len", "precision", "device", "lora-rank", "recompute"];
        for flag in for_a_log.iter().filter(|flag| config.is_set(flag) && config.options.logs.follow.is_none()) {
            tracing::warn!("--{flag} describes the log of --follow, and is not used. Give ranks MFUD_DECLARE instead");
        }
        daemon.until(signals.received()).await;
        daemon.stop(Job::MayGoOn).await
    })?;
    daemon::exit(0)
}

/// Binds nothing and contacts no sink, so it can run beside the daemon, or far from the node.
fn check(config: &Config, json: bool) -> anyhow::Result<()> {
    Ledger::default().handle(0.0, &Input::Settings(Box::new(config.ledger_settings()?)))?;
    let mut warnings = config.warnings();
    let sinks =
        BTreeMap::from([("otlp", otlp::check(&mut warnings)?), ("wandb", wandb::check(&config.options.wandb)?)]);
    let settings: Vec<_> = config.shown().collect();
    let lines = if json {
        vec![json!({"file": config.file.as_ref().map(|file| file.to_string_lossy()), "settings": settings, "peaks": config.peaks, "sinks": sinks, "warnings": warnings}).to_string()]
    } else {
        let settings =
            settings.iter().map(|shown| format!("{} = {}  ({})", shown.key, shown.values.join(", "), shown.from));
        let sinks = sinks.iter().map(|(sink, target)| format!("{sink}: {}", target.as_deref().unwrap_or("off")));
        let warnings = warnings.iter().map(|warning| format!("warning: {warning}"));
        let lines = settings.chain(sinks).chain(warnings).chain(["The settings are valid.".into()]);
        lines.map(|line| Printable(&line).to_string()).collect()
    };
    // `serve` ignores SIGPIPE, under which `println!` would panic at a closed pipe.
    _ = writeln!(std::io::stdout(), "{}", lines.join("\n"));
    Ok(())
}

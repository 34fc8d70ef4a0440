//! `mfud demo`: the daemon, with a simulated job.

use std::process::ExitCode;

use anyhow::Context;

use crate::config::Flags;
use crate::daemon::{self, Daemon, Job, StopSignals};
use crate::demo;

/// Run the daemon with a simulated job on 8 GPUs; needs neither a GPU nor Python
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut config = args.flags.load()?;
    // A socket of its own keeps the demo apart from a real daemon on the same machine.
    let folder =
        tempfile::Builder::new().prefix("mfud-demo-").tempdir_in("/tmp").context("cannot make a folder in /tmp")?;
    config.options.socket.get_or_insert_with(|| folder.path().join("mfud.sock"));
    config.options.hardware.simulated = true;
    daemon::block_on(async {
        let mut signals = StopSignals::listen()?;
        let daemon = Daemon::start(&args.flags, &config).await?;
        tracing::info!("this job is simulated; watch it at http://{}/ and end it with Ctrl-C", daemon.address);
        let played = daemon.until(demo::play(&daemon, signals.received())).await.unwrap_or(Ok(()));
        daemon.stop(Job::MayGoOn).await?;
        played.context("the simulated job lost its daemon")
    })?;
    drop(folder);
    daemon::exit(0)
}

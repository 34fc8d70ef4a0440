//! `mfud serve`: the daemon.

use std::process::ExitCode;

use crate::config::Flags;
use crate::daemon::{self, Daemon, StopSignals};

/// Run the daemon: take ranks' reports, sample the devices, and export MFU
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.flags.load()?;
    daemon::block_on(async {
        let mut signals = StopSignals::listen()?;
        let daemon = Daemon::start(&args.flags, &config).await?;
        signals.received().await;
        daemon.stop().await;
        Ok(())
    })?;
    daemon::exit(0)
}

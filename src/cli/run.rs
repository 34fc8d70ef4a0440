//! `mfud run`: a training command beside a daemon of its own.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use crate::config::Flags;
use crate::launch::daemon_process::DaemonProcess;
use crate::launch::supervisor::{self, Supervisor};
use crate::launch::{say, signal_probe};

/// Run a training command beside a daemon of its own, with no change to the script
#[derive(clap::Args)]
pub struct Args {
    /// The command and its arguments, as in `mfud run -- torchrun --nproc-per-node 8 train.py`
    #[arg(value_name = "COMMAND", required_unless_present = "signal_probe", trailing_var_arg = true)]
    command: Vec<OsString>,

    #[arg(long, hide = true, exclusive = true)]
    signal_probe: bool,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Some((program, arguments)) = args.command.split_first() else {
        signal_probe::serve()?;
        return Ok(ExitCode::SUCCESS);
    };
    let mut command = Command::new(program);
    command.args(arguments);
    if is_disabled() {
        supervisor::become_command(command);
    }
    let daemon = match DaemonProcess::start(&args.flags) {
        Ok(daemon) => daemon,
        Err(error) => {
            say(format_args!("training goes ahead without mfud: {error:#}"));
            supervisor::become_command(command)
        }
    };
    command.envs(daemon.environment());
    let supervisor = Supervisor::new();
    supervisor::exit_as(match supervisor.run(&mut command) {
        Ok(status) => {
            daemon.finish(&supervisor, status);
            status
        }
        Err(error) => {
            daemon.abandon();
            supervisor::cannot_run(&command, &error)
        }
    })
}

/// `MFUD_DISABLE`, read as the client reads it.
fn is_disabled() -> bool {
    let value = std::env::var("MFUD_DISABLE").unwrap_or_default();
    !["", "0", "false", "no", "off"].contains(&value.trim().to_lowercase().as_str())
}

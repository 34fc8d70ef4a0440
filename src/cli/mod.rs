//! The command line: one file per command.

mod accept;
mod comm;
mod compare;
mod demo;
mod devices;
mod doctor;
mod flops;
mod install_client;
mod profile;
mod query;
mod report;
mod requests;
mod run;
mod serve;
mod status;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use nix::sys::signal::{SigHandler, Signal, signal};

#[derive(Parser)]
#[command(name = "mfud", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Args),
    Run(run::Args),
    Demo(demo::Args),
    Status(status::Args),
    Accept(accept::Args),
    Doctor(doctor::Args),
    Flops(flops::Args),
    Devices(devices::Args),
    Comm(comm::Args),
    Report(report::Args),
    Compare(compare::Args),
    Profile(profile::Args),
    InstallClient(install_client::Args),
    /// Print a script that completes mfud's commands and flags in a shell
    Completions {
        shell: clap_complete::Shell,
    },
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    if !matches!(command, Command::Serve(_) | Command::Run(_) | Command::Demo(_)) {
        end_quietly_on_a_closed_pipe();
    }
    install_cryptography();
    let outcome = match command {
        Command::Serve(args) => serve::run(args),
        Command::Run(args) => run::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Status(args) => status::run(args),
        Command::Accept(args) => accept::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Flops(args) => flops::run(args),
        Command::Devices(args) => devices::run(args),
        Command::Comm(args) => comm::run(args),
        Command::Report(args) => report::run(args),
        Command::Compare(args) => compare::run(args),
        Command::Profile(args) => profile::run(args),
        Command::InstallClient(args) => install_client::run(args),
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut Cli::command(), "mfud", &mut std::io::stdout());
            Ok(ExitCode::SUCCESS)
        }
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}

/// Every HTTP client needs this first: reqwest panics without it, even for plain HTTP.
#[allow(deprecated, reason = "the provider that has post-quantum algorithms needs a larger C toolchain")]
fn install_cryptography() {
    _ = rustls::crypto::ring::default_provider().install_default();
}

/// Rust ignores SIGPIPE, which is right for a daemon, but makes `mfud devices | head` panic.
fn end_quietly_on_a_closed_pipe() {
    // SAFETY: this restores the default action and installs no handler.
    _ = unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) };
}

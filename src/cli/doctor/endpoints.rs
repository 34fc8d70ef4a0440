//! Findings about the socket, the port and the sinks. Only this node's own daemon is ever asked anything.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use nix::unistd::{AccessFlags, access};
use serde::Deserialize;

use super::environment::Environment;
use super::finding::{Finding, Verdict};
use crate::cli::query;
use crate::config::Config;
use crate::{daemon, export, socket};

pub fn examine(config: &Config, environment: Environment) -> anyhow::Result<Vec<Finding>> {
    let path = config.options.socket.clone().unwrap_or_else(socket::default_socket_path);
    // The runtime's `connect` does not wait where a frozen daemon's backlog is full.
    let connection = daemon::block_on(async { Ok(tokio::net::UnixStream::connect(&path).await.map(drop)) })?;
    let (port, health) = port(config.options.listen, environment);
    let mut findings = vec![socket(&path, connection, environment), port];
    findings.extend(sinks(config, health.as_ref()));
    Ok(findings)
}

fn socket(path: &Path, connection: io::Result<()>, environment: Environment) -> Finding {
    let finding = |status, found: &str| Finding::new("socket", status, format!("{}: {found}", path.display()));
    let Err(error) = connection else {
        return finding(Verdict::Ok, "a daemon is listening").advise(environment.to_share_socket());
    };
    let in_the_way = path.symlink_metadata().is_ok_and(|file| !file.file_type().is_socket());
    match error.kind() {
        _ if in_the_way => finding(Verdict::Failed, "this is not a socket").advise("Give another --socket."),
        ErrorKind::NotFound | ErrorKind::ConnectionRefused if path.parent().is_some_and(can_create_in) => {
            finding(Verdict::None, "no daemon is listening")
                .advise(format!("`mfud serve` can create it. {}", environment.to_share_socket()))
        }
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => finding(
            Verdict::Failed,
            "no daemon is listening, and this user cannot create the socket",
        )
        .advise(format!("Make its folder writable, or give another --socket. {}", environment.to_share_socket())),
        ErrorKind::PermissionDenied => finding(Verdict::Failed, "this user may not connect")
            .advise("Run the trainer in the daemon's group, or give the daemon --socket-mode 0666."),
        ErrorKind::WouldBlock => finding(Verdict::Failed, "the daemon accepts no connections").advise("Restart it."),
        ErrorKind::InvalidInput => {
            finding(Verdict::Failed, "the path is too long for a socket").advise("Give a shorter --socket.")
        }
        _ => finding(Verdict::Failed, &error.to_string()).advise("Give another --socket."),
    }
}

/// Whether the folder, or else the nearest above it that exists, can be written to.
fn can_create_in(folder: &Path) -> bool {
    let folder = folder.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
    folder.is_dir() && access(folder, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
}

/// The part of a running daemon's status that says how its sinks are doing.
#[derive(Deserialize)]
struct Health {
    sinks: BTreeMap<String, SinkHealth>,
}

#[derive(Deserialize)]
struct SinkHealth {
    up: Option<bool>,
}

fn port(address: SocketAddr, environment: Environment) -> (Finding, Option<Health>) {
    let finding = |status, found: &str| Finding::new("metrics", status, format!("{address}: {found}"));
    let (finding, health) = match TcpListener::bind(address) {
        Ok(_) => (finding(Verdict::Ok, "free for `mfud serve`"), None),
        Err(error) => match (error.kind() == ErrorKind::AddrInUse).then(|| ask_daemon(address)).flatten() {
            Some(health) => (finding(Verdict::Ok, "a daemon serves /metrics"), Some(health)),
            None => return (finding(Verdict::Failed, &error.to_string()).advise("Give another --listen."), None),
        },
    };
    if address.ip().is_loopback() && environment == Environment::Kubernetes {
        let advice = format!("Prometheus cannot reach a pod's loopback: give --listen :{}.", address.port());
        return (Finding { status: Verdict::Warning, ..finding.advise(advice) }, health);
    }
    (finding, health)
}

fn ask_daemon(address: SocketAddr) -> Option<Health> {
    #[derive(Deserialize)]
    struct Answer {
        health: Health,
    }
    query::ask::<Answer>(address, query::RUNS_PATH, None).ok().map(|answer| answer.health)
}

fn sinks(config: &Config, running: Option<&Health>) -> Vec<Finding> {
    let mut warnings = Vec::new();
    let sinks = [
        Sink {
            name: "otlp",
            destination: export::otlp::check(&mut warnings),
            switch: "OTEL_EXPORTER_OTLP_ENDPOINT",
            suspects: "the collector's address and protocol",
        },
        Sink {
            name: "wandb",
            destination: export::wandb::check(&config.options.wandb),
            switch: "--wandb-project",
            suspects: "WANDB_API_KEY and WANDB_BASE_URL",
        },
        Sink {
            name: "journal",
            destination: config.options.journal.journal.as_deref().map(writable_folder).transpose(),
            switch: "--journal DIR",
            suspects: "that its folder is writable and has room",
        },
    ];
    let warnings = warnings.into_iter().map(|warning| Finding::new("otlp", Verdict::Warning, warning));
    warnings.chain(sinks.map(|sink| sink.finding(running))).collect()
}

fn writable_folder(folder: &Path) -> anyhow::Result<String> {
    anyhow::ensure!(can_create_in(folder), "this user cannot write to {}; give another --journal", folder.display());
    Ok(folder.display().to_string())
}

struct Sink {
    name: &'static str,
    /// Where this command's settings would send it, if anywhere.
    destination: anyhow::Result<Option<String>>,
    switch: &'static str,
    /// What to look at when it fails.
    suspects: &'static str,
}

impl Sink {
    /// A running daemon knows best; without one, the settings say what it would do.
    fn finding(self, running: Option<&Health>) -> Finding {
        let finding = |status, found: &str| Finding::new(self.name, status, found);
        match (running.and_then(|health| health.sinks.get(self.name)).map(|sink| sink.up), self.destination) {
            (Some(Some(true)), _) => finding(Verdict::Ok, "the latest export succeeded"),
            (Some(Some(false)), _) => finding(Verdict::Failed, "the latest export failed")
                .advise(format!("The daemon's log says why. Check {}.", self.suspects)),
            (Some(None), _) => finding(Verdict::Ok, "on, with nothing exported yet"),
            (None, Err(error)) => finding(Verdict::Failed, &format!("{error:#}")),
            (None, Ok(Some(_))) if running.is_some() => {
                finding(Verdict::Warning, "configured here, but off in the daemon that is running")
            }
            (None, Ok(Some(destination))) => finding(Verdict::Ok, &format!("configured, and not tried: {destination}")),
            (None, Ok(None)) => finding(Verdict::None, &format!("off; {} turns it on", self.switch)),
        }
    }
}

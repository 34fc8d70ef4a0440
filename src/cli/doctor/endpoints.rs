//! Findings about the socket, the port and the sinks. Only this node's own daemon is ever asked anything.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;

use nix::unistd::{AccessFlags, access};
use serde::Deserialize;

use super::finding::{Finding, Status};
use super::setting::Setting;
use crate::config::Config;
use crate::{daemon, ingest};

pub fn examine(config: &Config, setting: Setting) -> anyhow::Result<Vec<Finding>> {
    let path = config.options.socket.clone().unwrap_or_else(ingest::default_socket_path);
    // The runtime's `connect` does not wait where a frozen daemon's backlog is full.
    let connection = daemon::block_on(async { Ok(tokio::net::UnixStream::connect(&path).await.map(drop)) })?;
    let (port, health) = port(config.options.listen, setting);
    let mut findings = vec![socket(&path, connection, setting), port];
    findings.extend(sinks(config, health.as_ref()));
    Ok(findings)
}

fn socket(path: &Path, connection: io::Result<()>, setting: Setting) -> Finding {
    let finding = |status, found: &str| Finding::new("socket", status, format!("{}: {found}", path.display()));
    let Err(error) = connection else {
        return finding(Status::Ok, "a daemon is listening").advise(setting.to_share_socket());
    };
    let in_the_way = path.symlink_metadata().is_ok_and(|file| !file.file_type().is_socket());
    match error.kind() {
        _ if in_the_way => finding(Status::Failed, "this is not a socket").advise("Give another --socket."),
        ErrorKind::NotFound | ErrorKind::ConnectionRefused if can_create(path) => {
            finding(Status::None, "no daemon is listening")
                .advise(format!("`mfud serve` can create it. {}", setting.to_share_socket()))
        }
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            finding(Status::Failed, "no daemon is listening, and this user cannot create the socket")
                .advise(format!("Make its folder writable, or give another --socket. {}", setting.to_share_socket()))
        }
        ErrorKind::PermissionDenied => finding(Status::Failed, "this user may not connect")
            .advise("Run the trainer in the daemon's group, or give the daemon --socket-mode 0666."),
        ErrorKind::WouldBlock => finding(Status::Failed, "the daemon accepts no connections").advise("Restart it."),
        ErrorKind::InvalidInput => {
            finding(Status::Failed, "the path is too long for a socket").advise("Give a shorter --socket.")
        }
        _ => finding(Status::Failed, &error.to_string()).advise("Give another --socket."),
    }
}

/// Whether the nearest folder that exists can be written to.
fn can_create(path: &Path) -> bool {
    let folder = path.ancestors().skip(1).find(|folder| folder.exists()).unwrap_or(Path::new("."));
    access(folder, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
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

fn port(address: SocketAddr, setting: Setting) -> (Finding, Option<Health>) {
    let finding = |status, found: &str| Finding::new("metrics", status, format!("{address}: {found}"));
    let (finding, health) = match TcpListener::bind(address) {
        Ok(_) => (finding(Status::Ok, "free for `mfud serve`"), None),
        Err(error) => match (error.kind() == ErrorKind::AddrInUse).then(|| ask_daemon(address)).flatten() {
            Some(health) => (finding(Status::Ok, "a daemon serves /metrics"), Some(health)),
            None => return (finding(Status::Failed, &error.to_string()).advise("Give another --listen."), None),
        },
    };
    if address.ip().is_loopback() && setting == Setting::Kubernetes {
        let advice = format!("Prometheus cannot reach a pod's loopback: give --listen :{}.", address.port());
        return (Finding { status: Status::Warning, ..finding.advise(advice) }, health);
    }
    (finding, health)
}

fn ask_daemon(mut address: SocketAddr) -> Option<Health> {
    #[derive(Deserialize)]
    struct Status {
        health: Health,
    }
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let agent = ureq::builder().try_proxy_from_env(false).redirects(0).timeout(Duration::from_secs(5)).build();
    let text = agent.get(&format!("http://{address}/api/v1/runs")).call().ok()?.into_string().ok()?;
    Some(serde_json::from_str::<Status>(&text).ok()?.health)
}

/// A running daemon knows best; without one, the settings say what it would do.
fn sinks(config: &Config, running: Option<&Health>) -> Vec<Finding> {
    let variable = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let has_collector = variable("OTEL_EXPORTER_OTLP_ENDPOINT") || variable("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT");
    let sinks = [
        ("otlp", has_collector, "OTEL_EXPORTER_OTLP_ENDPOINT", "the collector's address and protocol"),
        ("wandb", config.is_set("wandb-project"), "--wandb-project", "WANDB_API_KEY and WANDB_BASE_URL"),
        ("journal", config.is_set("journal"), "--journal DIR", "that its folder is writable and has room"),
    ];
    let finding = |(name, configured, switch, suspects)| match running.map(|health| health.sinks.get(name)) {
        Some(Some(SinkHealth { up: Some(true) })) => Finding::new(name, Status::Ok, "the latest export succeeded"),
        Some(Some(SinkHealth { up: Some(false) })) => Finding::new(name, Status::Failed, "the latest export failed")
            .advise(format!("The daemon's log says why. Check {suspects}.")),
        Some(Some(SinkHealth { up: None })) => Finding::new(name, Status::Ok, "on, with nothing exported yet"),
        None if configured => Finding::new(name, Status::Ok, "configured, and not tried without a daemon"),
        _ => Finding::new(name, Status::None, format!("off; {switch} turns it on")),
    };
    sinks.map(finding).into()
}

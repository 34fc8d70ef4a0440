//! Requests to a running daemon, over its socket, and the search for the daemon that has a run.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::Serialize;
use serde_json::Value;

use crate::config::Flags;
use crate::launch::daemon_process::private_sockets;
use crate::protocol::Request;
use crate::socket::default_socket_path;
use crate::text::Printable;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Several times a piece of a trace, or the names of all live runs.
const LINE_BYTES: u64 = 256 << 10;

/// A connection to the daemon.
pub struct Conversation(BufReader<UnixStream>);

impl Conversation {
    pub fn open(socket: &Path, request: &Request) -> anyhow::Result<Conversation> {
        let mut conversation = Conversation(BufReader::new(UnixStream::connect(socket)?));
        conversation.wait_up_to(Some(TIMEOUT))?;
        conversation.say(request)?;
        Ok(conversation)
    }

    pub fn wait_up_to(&mut self, patience: Option<Duration>) -> anyhow::Result<()> {
        Ok(self.0.get_ref().set_read_timeout(patience)?)
    }

    pub fn say(&mut self, message: &impl Serialize) -> anyhow::Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        Ok(self.0.get_mut().write_all(line.as_bytes())?)
    }

    pub fn hear<T: serde::de::DeserializeOwned>(&mut self) -> anyhow::Result<T> {
        let mut line = Vec::new();
        (&mut self.0).take(LINE_BYTES).read_until(b'\n', &mut line)?;
        ensure!(line.ends_with(b"\n"), "the connection has ended");
        Ok(serde_json::from_slice(&line)?)
    }
}

/// Where `mfud serve` listens, by `MFUD_SOCKET`, the config file or the default.
pub fn usual_socket() -> anyhow::Result<PathBuf> {
    Ok(Flags::default().load()?.options.socket.unwrap_or_else(default_socket_path))
}

/// The one live run that is meant, and its daemon's socket. Without a `socket`, each `mfud run` is asked too.
pub fn find_run(socket: Option<PathBuf>, name: Option<&str>) -> anyhow::Result<(PathBuf, String)> {
    let first = socket.clone().map_or_else(usual_socket, Ok)?;
    let others = if socket.is_none() { private_sockets() } else { Vec::new() };
    let mut live = Vec::new();
    for other in others.into_iter().filter(|other| *other != first) {
        live.extend(live_runs(&other).unwrap_or_default());
    }
    match live_runs(&first) {
        Ok(runs) => live.extend(runs),
        Err(error) if live.is_empty() => return Err(error),
        Err(_) => {}
    }
    let names = |runs: &[(PathBuf, String)]| {
        runs.iter().map(|(_, run)| format!("`{}`", Printable(run))).collect::<Vec<_>>().join(", ")
    };
    let meant: Vec<_> = live.iter().filter(|(_, run)| name.is_none_or(|name| name == run)).cloned().collect();
    match (&meant[..], name) {
        ([one], _) => Ok(one.clone()),
        _ if live.is_empty() => {
            bail!("the daemon at {} has no live run; for another, give its --socket", first.display())
        }
        ([], _) => bail!("no live run is called `{}`; there is {}", Printable(name.unwrap_or_default()), names(&live)),
        (_, None) => bail!("several runs are live; choose one with --run: {}", names(&meant)),
        (_, Some(_)) => {
            let sockets: Vec<_> = meant.iter().map(|(socket, _)| socket.display().to_string()).collect();
            bail!("several daemons have that run; choose one with --socket: {}", sockets.join(", "))
        }
    }
}

fn live_runs(socket: &Path) -> anyhow::Result<Vec<(PathBuf, String)>> {
    let reply = Conversation::open(socket, &Request::Runs).and_then(|mut daemon| daemon.hear::<Value>());
    let reply = reply.with_context(|| format!("no daemon answers at {}; give its --socket", socket.display()))?;
    let runs = reply["runs"].as_array().with_context(|| match reply["message"].as_str() {
        Some(message) if reply["reason"] != "malformed" => Printable(message).to_string(),
        _ => format!("the daemon at {} is too old for this; upgrade it", socket.display()),
    })?;
    Ok(runs.iter().filter_map(Value::as_str).map(|run| (socket.to_owned(), run.to_owned())).collect())
}

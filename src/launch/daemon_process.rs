//! The daemon of `mfud run`.
//!
//! It has a process of its own, so that a panic, or a crash in a driver, takes neither the command's signals nor its
//! exit status along. It ends when its link to the supervisor is closed.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{env, panic, process};

use anyhow::{Context, bail};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, geteuid, setsid};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use super::say;
use super::supervisor::{PASSED_ON, Supervisor};
use crate::config::{Config, Flags};
use crate::daemon::client;
use crate::daemon::{self, Daemon, Job};
use crate::hub::{Observer, host_name};
use crate::ledger::{Event, RunView};
use crate::report;

/// Training waits no longer for a daemon that is fetching its model, say. Ranks connect once it is there.
const START_WITHIN: Duration = Duration::from_secs(10);
/// Beyond `--drain`. The daemon's own deadlines add up to less.
const STOP_WITHIN: Duration = Duration::from_secs(10);
/// Leaves room, in a socket's 107 bytes, for the private folder and the socket's name.
const MAX_TEMPORARY_BYTES: usize = 80;
/// As many as the ledger remembers.
const MAX_SUMMARIES: usize = 256;

const FOLDER_PREFIX: &str = "mfud-run-";
const SOCKET_NAME: &str = "mfud.sock";
const LAUNCHES: &str = ".mfud";

const NOTHING_SEEN: &str = "no training was seen. mfud finds Hugging Face Trainer, Lightning and PyTorch optimizers in \
    Python 3.9+ processes of this node that inherit PYTHONPATH and run without -I, -E or -S. Any other loop needs a \
    mfud.Tracker in the script, or --follow with its log.";

pub struct DaemonProcess {
    pid: Pid,
    link: UnixStream,
    /// Holds the client and the socket.
    folder: TempDir,
    socket: PathBuf,
    drain: Duration,
    declared: Vec<(&'static str, String)>,
}

impl DaemonProcess {
    /// Returns when ranks can connect. The process must have one thread.
    pub fn start(flags: &Flags) -> anyhow::Result<DaemonProcess> {
        let mut config = flags.load()?;
        let folder = private_folder().context("cannot make a temporary folder; set TMPDIR")?;
        client::install(&client_folder(&folder))?;
        let socket = chosen_socket(&config).map_or_else(|| Ok(folder.path().join(SOCKET_NAME)), std::path::absolute)?;
        config.options.socket = Some(socket.clone());
        let journal = &mut config.options.journal;
        if journal.journal.is_none() {
            (journal.journal, journal.launches) = (Some(journal_folder()), Some(LAUNCHES.into()));
        }

        let logs = &config.options.logs;
        let declared = if logs.follow.is_none() { super::declared::environment(&logs.job) } else { Vec::new() };

        let (link, far_end) = UnixStream::pair()?;
        // SAFETY: there is no other thread, so the child may do anything.
        let ForkResult::Parent { child: pid } = (unsafe { fork() })? else {
            drop(link);
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| serve(flags, config, &far_end)));
            match outcome {
                Ok(Ok(())) => drop(folder),
                Ok(Err(error)) => say(format_args!("{error:#}")),
                Err(_) => {}
            }
            daemon::exit(0)
        };
        drop(far_end);
        link.set_read_timeout(Some(START_WITHIN))?;
        if let Ok(0) = (&link).read(&mut [0]) {
            _ = waitpid(pid, None);
            bail!("the daemon did not start");
        }
        Ok(DaemonProcess { pid, link, folder, socket, drain: config.options.drain, declared })
    }

    /// The variables that put the client into a command's Python processes, and point it at this daemon.
    pub fn environment(&self) -> Vec<(&'static str, OsString)> {
        let mut python_path = OsString::from(client_folder(&self.folder));
        // An empty entry would stand for the working directory.
        if let Some(rest) = env::var_os("PYTHONPATH").filter(|rest| !rest.is_empty()) {
            python_path.push(":");
            python_path.push(rest);
        }
        let declared = self.declared.iter().map(|(name, value)| (*name, value.into()));
        declared.chain([("PYTHONPATH", python_path), ("MFUD_SOCKET", self.socket.clone().into())]).collect()
    }

    /// Lets the daemon flush its sinks and print the summary, unless it hangs or the user will not wait.
    pub fn finish(self, supervisor: &Supervisor, status: process::ExitStatus) {
        if !self.is_running() {
            return say("the daemon ended before the command did, so there is no summary");
        }
        // As a shell would give it.
        let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(0);
        _ = (&self.link).write_all(&[code as u8]);
        _ = self.link.shutdown(Shutdown::Write);
        let (began, patience) = (Instant::now(), self.drain.saturating_add(STOP_WITHIN));
        while self.is_running() {
            let received = supervisor.next_signal(Duration::from_millis(200));
            if began.elapsed() > patience || received.is_some_and(|received| received.signal == Signal::SIGINT) {
                self.abandon();
                return say("the daemon was ended before it had finished");
            }
        }
    }

    /// Ends the daemon at once, without a summary.
    pub fn abandon(self) {
        _ = kill(self.pid, Signal::SIGKILL);
    }

    fn is_running(&self) -> bool {
        waitpid(self.pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
    }
}

fn serve(flags: &Flags, config: Config, mut link: &UnixStream) -> anyhow::Result<()> {
    // A signal to the job is for the command. The daemon stays to hear its last reports.
    _ = setsid();
    daemon::block_on(async {
        let _unheeded = PASSED_ON.map(|number| signal(SignalKind::from_raw(number as i32)));
        let daemon = start_on_any_port(flags, config).await?;
        let (hub, names) = (daemon.hub.clone(), RunNames::default());
        hub.observe(names.clone());
        _ = link.write_all(b"\n");
        link.set_nonblocking(true)?;
        let mut code = [0];
        let closed = daemon.until(tokio::net::UnixStream::from_std(link.try_clone()?)?.read(&mut code)).await;
        let job = match code {
            _ if closed.is_none() => Job::MayGoOn,
            [0] => Job::IsOver,
            [code] => Job::Failed(code.into()),
        };
        daemon.stop(job).await?;

        let views: Vec<_> = hub.with_ledger(|ledger, now| {
            let (names, superseded) = &mut *names.0.lock();
            // A followed log may have joined before the observer did.
            names.extend(ledger.runs(now).into_iter().map(|view| view.run));
            superseded.drain(..).chain(names.iter().filter_map(|name| ledger.run(now, name))).collect()
        });
        if views.is_empty() {
            say(NOTHING_SEEN);
        }
        views.iter().for_each(|view| _ = write!(io::stderr(), "\n{}", report::text::summary(view)));
        Ok(())
    })
}

async fn start_on_any_port(flags: &Flags, mut config: Config) -> anyhow::Result<Daemon> {
    let is_taken = |error: &anyhow::Error| {
        error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>()).any(|io| io.kind() == ErrorKind::AddrInUse)
    };
    match Daemon::start(flags, &config).await {
        Err(error) if is_taken(&error) && !config.is_set("listen") => {
            config.options.listen.set_port(0);
            Daemon::start(flags, &config).await
        }
        outcome => outcome,
    }
}

/// An inherited `MFUD_SOCKET` names another daemon, such as the node's, and is no choice for this one.
fn chosen_socket(config: &Config) -> Option<&Path> {
    let inherited = env::var_os("MFUD_SOCKET");
    config.options.socket.as_deref().filter(|path| inherited.as_deref() != Some(path.as_os_str()))
}

fn private_folder() -> io::Result<TempDir> {
    let make = |parent: &Path| {
        let owner_only = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        tempfile::Builder::new().prefix(FOLDER_PREFIX).permissions(owner_only).tempdir_in(parent)
    };
    let made = preferred_parent().and_then(|parent| make(&parent).ok());
    made.map_or_else(|| make(Path::new("/tmp")).or_else(|_| make(Path::new("/dev/shm"))), Ok)
}

fn preferred_parent() -> Option<PathBuf> {
    std::path::absolute(env::temp_dir()).ok().filter(|path| {
        // PYTHONPATH cannot quote a colon.
        let bytes = path.as_os_str().as_encoded_bytes();
        bytes.len() <= MAX_TEMPORARY_BYTES && !bytes.contains(&b':')
    })
}

fn client_folder(folder: &TempDir) -> PathBuf {
    folder.path().join("client")
}

/// A place of its own for each invocation, even where nodes share the working directory.
fn journal_folder() -> PathBuf {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace([':', '-'], "");
    Path::new(LAUNCHES).join(format!("{time}-{}-{}", host_name().replace('/', "_"), process::id()))
}

/// The sockets of the `mfud run`s that have this process's temporary folder, and that this user can reach.
pub fn private_sockets() -> Vec<PathBuf> {
    let parent = preferred_parent().unwrap_or_else(|| "/tmp".into());
    let entries = std::fs::read_dir(parent).into_iter().flatten().flatten();
    let is_own = |folder: std::fs::Metadata| geteuid().is_root() || folder.uid() == geteuid().as_raw();
    let folders = entries.filter(|entry| {
        entry.file_name().as_encoded_bytes().starts_with(FOLDER_PREFIX.as_bytes()) && entry.metadata().is_ok_and(is_own)
    });
    folders.map(|entry| entry.path().join(SOCKET_NAME)).collect()
}

/// The runs that were seen, including those that no longer linger at the end, and those whose name a later one took.
#[derive(Clone, Default)]
struct RunNames(Arc<Mutex<Seen>>);

type Seen = (BTreeSet<Arc<str>>, Vec<RunView>);

impl Observer for RunNames {
    fn event(&mut self, event: &Event) {
        let (names, superseded) = &mut *self.0.lock();
        match event {
            _ if names.len() + superseded.len() >= MAX_SUMMARIES => {}
            Event::Joined { run, .. } => _ = names.insert(run.clone()),
            Event::Superseded { view, .. } => superseded.extend(view.as_deref().cloned()),
            _ => {}
        }
    }
}

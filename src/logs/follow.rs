//! Follows a log on a thread of its own.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use notify::{RecommendedWatcher, RecursiveMode, Watcher};
use tracing::{debug, info, warn};

use super::connection::Connection;
use super::job::{self, JobOptions};
use super::reader::Reader;
use super::tail::{Growth, Tail};
use crate::hub::{Hub, Service};
use crate::text::Printable;

/// Network file systems send no notice of what other nodes write, so the file is also looked at this often.
const POLL_EVERY: Duration = Duration::from_millis(500);
/// A log that is written without a break is read in batches.
const REST: Duration = Duration::from_millis(10);

pub fn start(path: &Path, job: &JobOptions, hub: &Hub) -> anyhow::Result<Service> {
    let hub = hub.clone();
    let settings = hub.with_ledger(|ledger, _| ledger.settings().clone());
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    let mut follower = Follower {
        shown: Printable(&path.to_string_lossy()).to_string(),
        tail: Tail::new(path.into()),
        reader: Reader::new(job, &name, format!("log-{}", hub.now()))?,
        connection: Connection::new(hub.clone()),
        hub,
        condition: None,
        has_text: false,
    };
    let missing = job.missing_for_mfu(&settings, true);
    if !missing.is_empty() {
        warn!("{}: {}", follower.shown, job::request(&missing));
    }
    follower.hub.health().set_source("log", false);

    let stopping = Arc::new(AtomicBool::new(false));
    let (wake, woken) = mpsc::sync_channel(1);
    let (stop, notice, path) = (stopping.clone(), wake.clone(), path.to_owned());
    let thread = std::thread::Builder::new().name("log".into()).spawn(move || {
        follower.hub.panics().watch_this_thread();
        let _watcher = watch(path, notice).inspect_err(|error| debug!("the log is only polled: {error}"));
        follower.run(&woken, &stop);
    })?;
    Ok(Service::new(move |_| {
        stopping.store(true, Ordering::Relaxed);
        _ = wake.try_send(());
        _ = thread.join();
    }))
}

/// Watches the log's folder, since the file itself may come later or be replaced.
fn watch(path: PathBuf, wake: SyncSender<()>) -> notify::Result<RecommendedWatcher> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path).to_owned();
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
        if event.is_ok_and(|event| !event.kind.is_access() && event.paths.contains(&path)) {
            _ = wake.try_send(());
        }
    })?;
    watcher.watch(&folder, RecursiveMode::NonRecursive)?;
    Ok(watcher)
}

struct Follower {
    /// The path, for messages.
    shown: String,
    tail: Tail,
    reader: Reader,
    connection: Connection,
    hub: Hub,
    condition: Option<Condition>,
    has_text: bool,
}

/// How the following goes. Each change is logged.
#[derive(PartialEq)]
enum Condition {
    Absent,
    Unreadable(String),
    Empty,
    Unrecognised,
    Refused(String),
    Lacking(Vec<&'static str>),
    Following(&'static str),
}

impl Follower {
    fn run(&mut self, woken: &Receiver<()>, stopping: &AtomicBool) {
        self.catch_up();
        self.retire_if_old();
        while !stopping.load(Ordering::Relaxed) {
            std::thread::sleep(REST);
            _ = woken.recv_timeout(POLL_EVERY);
            self.catch_up();
            self.connection.keep_alive();
        }
    }

    fn catch_up(&mut self) {
        let outcome = loop {
            match self.tail.next() {
                Ok(Growth::Bytes(bytes)) => self.reader.push(&bytes),
                Ok(Growth::Replaced) => self.reader.begin_file(),
                Ok(Growth::Nothing) => break Ok(()),
                Err(error) => break Err(error),
            }
            self.has_text = true;
            self.pass_on();
        };
        self.announce(self.condition(outcome));
    }

    /// A log that had fallen silent before the daemon started shows what became of its job, and is no live run.
    fn retire_if_old(&mut self) {
        let Some(age) = self.tail.age().filter(|age| age.as_secs_f64() > self.connection.patience()) else { return };
        let age = humantime::format_duration(Duration::from_secs(age.as_secs()));
        self.reader.flush();
        self.pass_on();
        self.connection.leave();
        info!("{}: last written {age} ago, so its job counts as ended until the log grows", self.shown);
    }

    fn pass_on(&mut self) {
        for note in self.reader.notes() {
            warn!("{}: {note}", self.shown);
        }
        for message in self.reader.messages() {
            match message {
                Ok((_, message)) => self.connection.send(message),
                Err(rejection) => self.hub.health().reject(&rejection),
            }
        }
    }

    fn condition(&self, outcome: io::Result<()>) -> Condition {
        let missing = self.reader.missing();
        if let (Ok(()), Some(why)) = (&outcome, self.reader.objection()) {
            return Condition::Refused(why.into());
        }
        match (outcome, self.reader.format()) {
            (Err(error), _) if error.kind() == io::ErrorKind::NotFound => Condition::Absent,
            (Err(error), _) => Condition::Unreadable(error.to_string()),
            (Ok(()), None) if self.has_text => Condition::Unrecognised,
            (Ok(()), None) => Condition::Empty,
            (Ok(()), Some(format)) if missing.is_empty() => Condition::Following(format.name),
            (Ok(()), Some(_)) => Condition::Lacking(missing),
        }
    }

    fn announce(&mut self, condition: Condition) {
        if self.condition.as_ref() == Some(&condition) {
            return;
        }
        let path = &self.shown;
        match &condition {
            Condition::Absent => info!("{path}: waiting for the file to appear"),
            Condition::Unreadable(error) => warn!("{path}: cannot be read: {error}"),
            Condition::Empty => info!("{path}: empty so far"),
            Condition::Unrecognised => warn!("{path}: so far, {}", self.reader.unknown_format()),
            Condition::Refused(why) => warn!("{path}: its steps are left out: {why}"),
            Condition::Lacking(flags) => warn!("{path}: {}", job::request(flags)),
            Condition::Following(format) => info!("{path}: following a log of {format}"),
        }
        self.hub.health().set_source("log", matches!(condition, Condition::Following(_)));
        self.condition = Some(condition);
    }
}

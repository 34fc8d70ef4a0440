//! Wires the parts together, and takes them down in order.

mod allocator;
pub mod client;
pub mod log;
mod samplers;
mod stderr;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinHandle;

use crate::config::{Config, Flags, reload};
use crate::hub::{Hub, Service, service};
use crate::ledger::Input;
use crate::protocol::limits;
use crate::{export, journal, logs, socket, web};

const TICK: Duration = Duration::from_millis(500);
/// Together well under the five seconds in which the daemon promises to end.
const SOURCES_STOP_WITHIN: Duration = Duration::from_millis(700);
const SINKS_STOP_WITHIN: Duration = Duration::from_millis(3000);
/// Files that ranks must leave for scrapers, the journal, sinks and samplers.
const OTHER_FILES: u64 = 128;

pub struct Daemon {
    pub hub: Hub,
    pub socket: PathBuf,
    pub address: SocketAddr,
    drain: Duration,
    ingest: socket::Server,
    web: web::Server,
    ticker: JoinHandle<()>,
    sources: Vec<Service>,
    sinks: Vec<Service>,
}

/// What is known of the training when its daemon stops.
#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    MayGoOn,
    IsOver,
    /// It is over, with this exit code.
    Failed(i32),
}

impl Daemon {
    /// Starts serving, in the current runtime. `config` is what `flags` loaded, with any defaults of the command.
    pub async fn start(flags: &Flags, config: &Config) -> anyhow::Result<Daemon> {
        let options = &config.options;
        allocator::return_large_blocks();
        log::init(options.log_level);
        survive_file_size_limits();
        let connections = make_room_for_connections();
        let hub = Hub::default();
        hub.panics().watch_this_thread();
        let settings = Input::Settings(Box::new(config.ledger_settings()?));
        // Before the socket, whose presence tells a trainer that the client is in place.
        options.install_client.as_deref().map_or(Ok(()), client::install)?;
        let socket = socket::Socket::bind(options.socket.as_deref(), options.socket_mode).await?;
        let listener = web::bind(options.listen).await?;
        let (path, address) = (socket.path().to_owned(), listener.local_addr()?);

        hub.observe(log::EventLogger::default());
        // Sinks start first and stop last, so that they see every input. One that the settings do not ask for is `None`.
        let sinks = [
            journal::start(&options.journal, &hub)?,
            export::otlp::start(options.listen.port(), &hub)?,
            export::wandb::start(&options.wandb, &hub)?,
        ];
        let sinks = sinks.into_iter().flatten().collect();
        let web = web::Server::start(listener, &hub);
        hub.submit(&settings)?;
        let sources = [
            reload::start(flags, config, &hub)?,
            samplers::start(&options.hardware, &config.peaks, &hub)?,
            logs::start(&options.logs, &hub)?,
        ];
        let sources = sources.into_iter().flatten().collect();
        let ingest = socket::Server::start(socket, hub.clone(), connections);
        let ticker = tokio::spawn(tick(hub.clone()));
        tracing::info!("ranks report to {}; metrics are at http://{address}/metrics", path.display());
        Ok(Daemon { hub, socket: path, address, drain: options.drain, ingest, web, ticker, sources, sinks })
    }

    /// Waits for `end`, or returns `None` when the daemon cannot go on. Either way it is to be stopped next.
    pub async fn until<T>(&self, end: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            outcome = end => Some(outcome),
            () = self.hub.panics().happened() => None,
        }
    }

    /// Waits for a last scrape if asked to, reads all that ranks have sent, and flushes the sinks. An error says why
    /// the daemon could not go on.
    pub async fn stop(self, job: Job) -> anyhow::Result<()> {
        if !self.drain.is_zero() && self.hub.panics().check().is_ok() {
            tracing::info!("waiting up to {} for a last scrape", humantime::format_duration(self.drain));
            _ = tokio::time::timeout(self.drain, self.web.last_scrapes()).await;
        }
        self.web.stop().await;
        service::stop(self.sources, SOURCES_STOP_WITHIN).await;
        if job == Job::MayGoOn {
            self.hub.announce_hang_up();
        }
        self.ingest.stop().await;
        if let Job::Failed(code) = job {
            _ = self.hub.submit(&Input::Exit { code });
        }
        self.ticker.abort();
        service::stop(self.sinks, SINKS_STOP_WITHIN).await;
        self.hub.panics().check()
    }
}

/// Runs `work` on the one thread that ingests and answers scrapes: more threads would only add hand-overs.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

/// SIGTERM and SIGINT. Listen before the daemon starts, so that an early signal drains too.
pub struct StopSignals([Signal; 2]);

impl StopSignals {
    pub fn listen() -> std::io::Result<StopSignals> {
        Ok(StopSignals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn received(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Ends the process without running the destructors of loaded libraries, which can wait on a hung driver.
pub fn exit(code: i32) -> ! {
    _ = std::io::stdout().flush();
    // SAFETY: `_exit` takes no pointers and never returns.
    unsafe { libc::_exit(code) }
}

async fn tick(hub: Hub) {
    loop {
        tokio::time::sleep(TICK).await;
        hub.tick();
    }
}

/// Under a limit on the size of files, a write to the log or the journal should fail rather than end the process.
fn survive_file_size_limits() {
    // SAFETY: this installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Raises the limit on open files, whose usual 1,024 are too few. Returns how many connections of ranks then fit.
fn make_room_for_connections() -> usize {
    let needed = 2 * limits::CONNECTIONS as u64;
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return limits::CONNECTIONS };
    let raised = soft.max(needed.min(hard));
    let files = setrlimit(Resource::RLIMIT_NOFILE, raised, hard).map_or(soft, |()| raised);
    (files - OTHER_FILES.min(files / 2)).min(limits::CONNECTIONS as u64) as usize
}

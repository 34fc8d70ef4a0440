//! The thread that writes segments, and outlasts whatever the disk does.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::signal::{SigSet, Signal};
use tracing::{info, warn};

use super::configs::Stored;
use super::folder;
use super::record::{Header, Record, VERSION};
use super::recorder::{Piece, SharedRecorder};
use crate::hub::Hub;

pub const SINK: &str = "journal";
/// What a daemon that is killed can lose.
const WRITE_EVERY: Duration = Duration::from_millis(200);
const RETRY_EVERY: Duration = Duration::from_secs(1);
const WARN_EVERY: Duration = Duration::from_secs(60);

pub struct Writer {
    folder: PathBuf,
    folder_bytes: u64,
    segment_bytes: u64,
    hub: Hub,
    /// That of the latest segment.
    header: Header,
    file: Option<File>,
    failed: Option<Instant>,
    warned: Option<Instant>,
    /// A failure has been logged, and the recovery from it has not.
    failure_is_logged: bool,
}

impl Writer {
    pub fn new(folder: PathBuf, folder_bytes: u64, segment_bytes: u64, hub: Hub) -> Writer {
        let host = crate::hub::host_name();
        let recording = recording_name(&host);
        let mfud = env!("CARGO_PKG_VERSION").into();
        let header = Header { v: VERSION, time: 0.0, recording, segment: 0, host, mfud, follows: None, gap: false };
        let (file, failed, warned) = (None, None, None);
        Writer { folder, folder_bytes, segment_bytes, hub, header, file, failed, warned, failure_is_logged: false }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn host(&self) -> &str {
        &self.header.host
    }

    pub fn follow(&mut self, recording: Option<String>) {
        self.header.follows = recording;
    }

    /// Returns once the recorder is closed and empty.
    pub fn run(mut self, recorder: &SharedRecorder) {
        // Under a limit on file sizes, a write should fail rather than end the process.
        _ = SigSet::from(Signal::SIGXFSZ).thread_block();
        loop {
            let batch = {
                let mut recorder = recorder.wait(WRITE_EVERY);
                if self.failed.is_none_or(|failed| failed.elapsed() >= RETRY_EVERY) {
                    recorder.resume();
                }
                recorder.take()
            };
            if batch.dropped > 0 {
                self.hub.health().note_dropped(SINK, batch.dropped);
                if self.failed.is_none() {
                    self.warn("the disk does not keep up");
                }
            }
            self.write_all(&batch.pieces, recorder);
            if batch.is_last {
                _ = self.file.map(|file| file.sync_data());
                return;
            }
        }
    }

    fn write_all(&mut self, pieces: &[Piece], recorder: &SharedRecorder) {
        for (at, piece) in pieces.iter().enumerate() {
            let outcome = match piece {
                Piece::Start { time, gap, configs, state } => self.begin_segment(*time, *gap, configs, state),
                Piece::Lines(lines) => self.append(lines),
            };
            self.hub.health().note_export(SINK, outcome.is_ok());
            if let Err(error) = outcome {
                (self.file, self.failed) = (None, Some(Instant::now()));
                let queued = recorder.lock().suspend();
                self.hub.health().note_dropped(SINK, pieces[at..].iter().chain(&queued).map(records_in).sum());
                self.warn(error);
                return;
            }
            self.failed = None;
            if matches!(piece, Piece::Lines(_)) && std::mem::take(&mut self.failure_is_logged) {
                info!("the journal in {} is written again", self.folder.display());
            }
        }
    }

    fn begin_segment(&mut self, time: f64, gap: bool, configs: &[Arc<Stored>], state: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let header = Header { time, gap, segment: self.header.segment + 1, ..self.header.clone() };
        let path = self.folder.join(format!("{}.{:06}.jsonl", header.recording, header.segment));
        let mut opening = Vec::new();
        Record::Header(header.clone()).write_line(&mut opening);
        let mut lines = [&opening[..]].into_iter().chain(configs.iter().map(|config| &config.line[..])).chain([state]);

        let mut file = File::create_new(&path)?;
        // The lock tells other daemons that this file is in use. Some network file systems have none.
        _ = file.try_lock();
        lines.try_for_each(|line| file.write_all(line)).inspect_err(|_| _ = fs::remove_file(&path))?;
        (self.file, self.header) = (Some(file), header);
        // Only now, so that a disk that takes nothing new costs nothing old.
        if let Err(error) = folder::trim(&self.folder, self.folder_bytes - self.segment_bytes, &path) {
            self.warn(format_args!("cannot delete its oldest file: {error}"));
        }
        Ok(())
    }

    fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        match &mut self.file {
            Some(file) if file.metadata()?.nlink() > 0 => file.write_all(lines),
            _ => Err(io::Error::other("its file was deleted")),
        }
    }

    fn warn(&mut self, problem: impl std::fmt::Display) {
        if self.warned.is_none_or(|warned| warned.elapsed() >= WARN_EVERY) {
            warn!("the journal in {} has a problem: {problem}; metrics are not affected", self.folder.display());
            (self.warned, self.failure_is_logged) = (Some(Instant::now()), self.failed.is_some());
        }
    }
}

/// The time and the host are for people. The random part tells apart daemons that share both, and a process id.
fn recording_name(host: &str) -> String {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
    let host: String = host.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').take(64).collect();
    format!("{time}-{host}-{:08x}", fastrand::u32(..))
}

fn records_in(piece: &Piece) -> u64 {
    match piece {
        Piece::Start { .. } => 0,
        Piece::Lines(lines) => memchr::memchr_iter(b'\n', lines).count() as u64,
    }
}

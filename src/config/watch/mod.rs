//! Notices that files have changed, however that was done.
//!
//! Editors rename a new file over the old, and Kubernetes swaps a link above it, so a watch on a file would soon watch
//! nothing. Folders are watched instead, and their events only say when to look at the files again.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

/// A file counts as written once it has stayed the same for this long.
const SETTLE: Duration = Duration::from_millis(150);

/// A file's inode, size and time of change, after following links. `None` where there is no file.
type Stamp = Option<(u64, u64, i64, i64)>;

pub struct Watch {
    /// `None` where the system has no watches to spare.
    watcher: Option<RecommendedWatcher>,
    events: Receiver<()>,
    /// Network file systems tell of no write by another machine, so the files are also looked at this often.
    poll: Duration,
    folders: BTreeSet<PathBuf>,
    seen: Vec<Stamp>,
}

impl Watch {
    pub fn new(poll: Duration) -> Watch {
        let (sender, events) = mpsc::sync_channel(1);
        let changes_only = notify::Config::default().with_event_kinds(EventKindMask::CORE);
        let watcher = RecommendedWatcher::new(move |_| _ = sender.try_send(()), changes_only)
            .inspect_err(|error| tracing::info!("cannot watch files ({error}); looking at them every {poll:?}"));
        Watch { watcher: watcher.ok(), events, poll, folders: BTreeSet::new(), seen: Vec::new() }
    }

    /// Returns when `files` are no longer as they were at the last return. The first call counts them as changed.
    pub fn changed(&mut self, files: &[PathBuf]) {
        loop {
            self.follow(files);
            let now = stamps(files);
            if now == self.seen {
                self.wait();
            }
            // This also limits how often a busy folder is looked at.
            std::thread::sleep(SETTLE);
            if now != self.seen && now == stamps(files) {
                self.seen = now;
                return;
            }
        }
    }

    fn wait(&self) {
        match self.watcher {
            Some(_) => _ = self.events.recv_timeout(self.poll),
            None => std::thread::sleep(self.poll),
        }
    }

    /// Watches the folder of each file and of the file that it links to, or the nearest folder that exists yet.
    fn follow(&mut self, files: &[PathBuf]) {
        let Some(watcher) = &mut self.watcher else { return };
        let places = files.iter().flat_map(|file| [std::path::absolute(file), file.canonicalize()]).flatten();
        let folders: BTreeSet<_> = places.filter_map(|place| nearest_folder(&place)).collect();
        for gone in self.folders.difference(&folders) {
            _ = watcher.unwatch(gone);
        }
        // Also those that are watched already: a folder that was replaced has lost its watch.
        for folder in &folders {
            _ = watcher.watch(folder, RecursiveMode::NonRecursive);
        }
        self.folders = folders;
    }
}

fn nearest_folder(file: &Path) -> Option<PathBuf> {
    file.ancestors().skip(1).find(|folder| folder.is_dir())?.canonicalize().ok()
}

fn stamps(files: &[PathBuf]) -> Vec<Stamp> {
    let stamp = |file: &PathBuf| {
        let found = file.metadata().ok().filter(|found| found.is_file())?;
        Some((found.ino(), found.len(), found.ctime(), found.ctime_nsec()))
    };
    files.iter().map(stamp).collect()
}

#[cfg(test)]
mod tests;

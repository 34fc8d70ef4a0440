//! Finds what an earlier `mfud run` had learnt of a job that is resumed. Each launch has a journal's folder of its own.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};

use tracing::info;

use super::folder::{self, Segment};
use super::recovery;
use crate::hub::{Hub, Observer, host_name};
use crate::ledger::{Input, Memory};
use crate::protocol::{Message, limits};
use crate::text::Printable;

/// The latest folders that are searched. Each node of a launch has one.
const LAUNCHES: usize = 256;

/// Passes on the name of each run that resumes, once.
struct Resumed {
    /// The scheduler says that this is no first start, whatever step the ranks count from.
    is_requeued: bool,
    seen: BTreeSet<String>,
    names: SyncSender<String>,
}

impl Observer for Resumed {
    fn input(&mut self, _now: f64, input: &Input) {
        if let Input::Message { message: Message::Hello(hello), .. } = input
            && self.seen.len() < limits::LIVE_RUNS
            && self.seen.insert(hello.run.clone())
            && (hello.first_step > 0 || self.is_requeued)
        {
            _ = self.names.try_send(hello.run.clone());
        }
    }
}

/// `launches` holds the folders of all launches.
pub fn start(launches: PathBuf, own: PathBuf, hub: Hub) -> std::io::Result<()> {
    let (names, resumed) = mpsc::sync_channel(limits::LIVE_RUNS);
    let is_requeued = std::env::var("SLURM_RESTART_COUNT").is_ok_and(|count| count != "0");
    hub.observe(Resumed { is_requeued, seen: BTreeSet::new(), names });
    let recover = move || {
        for memory in resumed.iter().filter_map(|run| find(&launches, &own, &run)) {
            let run = memory.run.clone();
            _ = hub.submit(&Input::Memory(Box::new(memory)));
            info!("{}: goes on from an earlier launch's journal", Printable(&run));
        }
    };
    std::thread::Builder::new().name("requeue".into()).spawn(recover).map(drop)
}

fn find(launches: &Path, own: &Path, run: &str) -> Option<Memory> {
    // A folder's name begins with the time of its launch.
    let folders: BTreeSet<_> = fs::read_dir(launches).ok()?.flatten().map(|entry| entry.path()).collect();
    let needle = format!("\"run\":{}", serde_json::to_string(run).ok()?);
    let names_it = |segment: &Segment| {
        fs::read(&segment.path).is_ok_and(|text| memchr::memmem::find(&text, needle.as_bytes()).is_some())
    };
    let journals = folders.iter().rev().filter(|folder| *folder != own).take(LAUNCHES).map(|folder| {
        let mut segments = folder::readable(folder);
        Segment::sort(&mut segments);
        segments
    });
    let mut earlier = journals.filter(|it| it.last().is_some_and(|last| !last.is_being_written() && names_it(last)));
    let latest = earlier.next()?;
    // Of the nodes of that launch, this one knows these ranks best.
    let (host, ended) = (host_name(), latest.last()?.modified);
    let is_beside = |it: &Vec<Segment>| {
        it.last().is_some_and(|last| ended.duration_since(last.modified).unwrap_or_default().as_secs() < 60)
    };
    let is_ours = |it: &Vec<Segment>| it.last().is_some_and(|last| last.header.host == host);
    let segments =
        if is_ours(&latest) { latest } else { earlier.take_while(is_beside).find(is_ours).unwrap_or(latest) };
    let recording = segments.last()?.header.recording.clone();
    let memories = recovery::replay(recovery::history(segments, &recording), &recording);
    memories.into_iter().find(|memory| &*memory.run == run)
}

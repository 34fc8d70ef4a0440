//! Hands the baselines of an earlier daemon to this one, by replaying the end of its journal.

use std::collections::HashSet;
use std::path::Path;
use std::sync::mpsc::Sender;

use tracing::{info, warn};

use super::folder::{self, Segment};
use super::replay::{Overrides, Replay};
use crate::hub::Hub;
use crate::ledger::Memory;

/// Some hours of a busy node, which take a second or two to replay.
const REPLAYED_BYTES: u64 = 64_000_000;

/// Begins to recover on a thread of its own, which drops `done` at its end. Returns the recording that it reads.
pub fn start(folder: &Path, host: &str, hub: Hub, done: Sender<()>) -> Option<String> {
    let mut segments = folder::readable(folder);
    let recording = predecessor(&segments, host)?;
    Segment::sort(&mut segments);
    let (history, last) = (history(segments, &recording), recording.clone());
    let recover = move || {
        let memories = replay(history, &last);
        let learnt = memories.iter().filter(|memory| memory.detector.baseline(None).is_some()).count();
        hub.with_ledger(|ledger, _| memories.into_iter().for_each(|memory| ledger.restore(memory)));
        if learnt > 0 {
            info!("baselines recovered from the journal: {learnt}");
        }
        drop(done);
    };
    std::thread::Builder::new().name("recovery".into()).spawn(recover).ok()?;
    Some(recording)
}

/// What the daemon of `recording` knew at its end.
pub fn replay(history: Vec<Segment>, recording: &str) -> Vec<Memory> {
    let mut observer = ();
    let mut replay = Replay::new(Overrides::default(), &mut observer);
    if let Err(error) = replay.read_segments(history) {
        warn!("cannot recover baselines from the journal: {error:#}");
    }
    replay.into_memories(recording)
}

/// The latest recording that has ended and has no successor. One of this host comes first, but a pod's name changes.
fn predecessor(segments: &[Segment], host: &str) -> Option<String> {
    let followed = segments.iter().filter_map(|segment| segment.header.follows.as_ref());
    let live = segments.iter().filter(|segment| segment.is_being_written()).map(|segment| &segment.header.recording);
    let taken: HashSet<_> = followed.chain(live).collect();
    let free = segments.iter().filter(|segment| !taken.contains(&segment.header.recording));
    let latest = free.max_by_key(|segment| (segment.header.host == host, segment.modified))?;
    Some(latest.header.recording.clone())
}

/// The last of the sorted `segments` that belong to `recording` or to those that it follows.
pub fn history(segments: Vec<Segment>, recording: &str) -> Vec<Segment> {
    let mut lineage = HashSet::from([recording.to_owned()]);
    let (mut history, mut bytes) = (Vec::new(), 0);
    for segment in segments.into_iter().rev() {
        if bytes < REPLAYED_BYTES && lineage.contains(&segment.header.recording) {
            lineage.extend(segment.header.follows.clone());
            bytes += segment.bytes;
            history.push(segment);
        }
    }
    history
}

//! Receives the traces of a live run's ranks, and keeps them as files.
//!
//! Until it is whole, a trace is in a file without a name, so that nothing is left of it however the command ends.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::cli::requests::Conversation;
use crate::launch::say;
use crate::protocol::TraceProgress;
use crate::text::units::counted;
use crate::text::{Printable, ranks_named};

const NAME_CHARS: usize = 48;
const DAEMON_GONE: &str = "the daemon went away; the ranks drop the trace at their next step, and train on";

/// What has come, once no more will.
pub struct Gathered {
    pub traces: BTreeMap<u32, Received>,
    pub steps: u64,
    pub world_size: u32,
    /// Of an untraced step.
    pub step_seconds: f64,
}

pub struct Received {
    file: File,
    pub first_step: u64,
    /// Why CUPTI was not detached.
    pub attached: Option<String>,
}

/// Fails before the run has paid for a trace that could not be kept.
pub fn check_folder(folder: &Path) -> anyhow::Result<()> {
    nameless_file(folder).and_then(|mut file| file.write_all(b"\n")).with_context(|| cannot_write(folder))
}

pub fn gather(daemon: &mut Conversation, run: &str, folder: &Path) -> anyhow::Result<Gathered> {
    let (mut traces, mut untraced) = (BTreeMap::new(), BTreeMap::<String, Vec<u32>>::new());
    let (mut steps, mut world_size) = (0, 0);
    loop {
        match daemon.hear().context(DAEMON_GONE)? {
            TraceProgress::Asked { ranks, steps: count, world_size: size } => {
                (steps, world_size) = (count, size);
                say(format_args!(
                    "asking {} of `{}` to trace {}. This costs the run some seconds; Ctrl-C calls it off.",
                    ranks_named(&ranks),
                    Printable(run),
                    counted(steps, "step"),
                ));
                // From here on the daemon has a deadline for everything.
                daemon.wait_up_to(None)?;
            }
            TraceProgress::Traced { rank, first_step, attached } => {
                let file = nameless_file(folder).with_context(|| cannot_write(folder))?;
                traces.insert(rank, Received { file, first_step, attached });
            }
            TraceProgress::Part { rank, data } => {
                let trace = traces.get_mut(&rank).context("the daemon sent a trace that it had not announced")?;
                trace.file.write_all(&BASE64_STANDARD.decode(data)?).with_context(|| cannot_write(folder))?;
            }
            TraceProgress::Untraced { rank, why } => {
                traces.remove(&rank);
                untraced.entry(why).or_default().push(rank);
            }
            TraceProgress::Gathered { step_seconds } => {
                let reasons = untraced.into_iter().map(|(why, mut ranks)| {
                    ranks.sort_unstable();
                    format!("no trace of {}: {}", ranks_named(&ranks), Printable(&why))
                });
                if traces.is_empty() {
                    bail!("{}", reasons.collect::<Vec<_>>().join("\n       "));
                }
                reasons.for_each(say);
                return Ok(Gathered { traces, steps, world_size, step_seconds });
            }
            TraceProgress::Error { message } => bail!("{}", Printable(&message)),
            TraceProgress::Ready { .. } | TraceProgress::Sent { .. } | TraceProgress::Afterwards { .. } => {}
        }
    }
}

impl Gathered {
    /// Gives each trace a name in `folder`.
    pub fn keep(&mut self, folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
        let keep = |(rank, trace): (&u32, &mut Received)| -> io::Result<PathBuf> {
            fs::create_dir_all(folder)?;
            let path = folder.join(format!("rank-{rank}.json.gz"));
            let mut file = File::create_new(&path)?;
            trace.file.rewind()?;
            io::copy(&mut trace.file, &mut file).inspect_err(|_| _ = fs::remove_file(&path))?;
            trace.file.set_len(0)?;
            Ok(path)
        };
        self.traces.iter_mut().map(keep).collect::<Result<_, _>>().with_context(|| cannot_write(folder))
    }
}

/// A new folder for the traces of `run`, within `parent`.
pub fn folder_for(run: &str, parent: &Path) -> anyhow::Result<PathBuf> {
    let plain = |char: char| if char.is_alphanumeric() || "._-".contains(char) { char } else { '_' };
    let name: String = run.chars().take(NAME_CHARS).map(plain).collect();
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace([':', '-'], "");
    Ok(std::path::absolute(parent)?.join(format!("profile-{name}-{time}")))
}

/// On the disk of `folder`, which need not exist yet.
fn nameless_file(folder: &Path) -> io::Result<File> {
    tempfile::tempfile_in(folder.ancestors().find(|it| it.exists()).unwrap_or(folder))
}

fn cannot_write(folder: &Path) -> String {
    format!("cannot keep traces in {}; give another --output", folder.parent().unwrap_or(folder).display())
}

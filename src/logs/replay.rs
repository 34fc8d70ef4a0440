//! Reads a whole log.

use std::io::Read;

use anyhow::{Context, bail};

use super::entry::Note;
use super::job::{self, JobOptions};
use super::reader::{CHUNK_BYTES, Reader};
use crate::ledger::{Input, Settings};
use crate::peak::{PeakTable, Precision};
use crate::protocol::{Message, Rejection};
use crate::text::Printable;

/// How compressed files begin, and the program that prints their text.
const COMPRESSED: [(&[u8], &str); 5] = [
    (b"\x1f\x8b", "zcat"),
    (b"\x28\xb5\x2f\xfd", "zstdcat"),
    (b"\xfd7zXZ", "xzcat"),
    (b"BZh9", "bzcat"),
    (b"PK\x03\x04", "unzip -p"),
];

/// Reads a whole log, passing each ledger input with its time to `each`. Time counts from 0, in seconds.
/// Returns what the user should know about the log.
///
/// `name` is the default name of the run. `settings` are the ledger's, so that an input that neither they nor `job`
/// give is an error that names its flag.
pub fn replay(
    mut log: impl Read,
    name: &str,
    job: &JobOptions,
    settings: &Settings,
    each: &mut dyn FnMut(f64, Input) -> Result<(), Rejection>,
) -> anyhow::Result<Vec<Note>> {
    let mut reader = Reader::new(job, name, "log".into())?;
    let mut missing = job.missing_for_mfu(settings, false);
    let (mut connection, mut now) = (0, 0.0);
    let (mut chunk, mut notes) = (Vec::new(), Vec::new());
    for index in 0_u64.. {
        chunk.clear();
        let length = log.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut chunk).context("cannot read the log")?;
        if let Some((_, program)) = COMPRESSED.iter().find(|(magic, _)| index == 0 && chunk.starts_with(magic)) {
            bail!("the log is compressed: pipe it through `{program}`, and give - as its path");
        }
        reader.push(&chunk);
        if length == 0 {
            reader.flush();
        }
        notes.extend(reader.notes());
        for message in reader.messages().filter(|_| missing.is_empty()) {
            let (time, message) = message?;
            now = time;
            connection += u64::from(matches!(message, Message::Hello(_)));
            each(time, Input::Message { connection, message })?;
        }
        if length == 0 || reader.has_reported() && !missing.is_empty() {
            break;
        }
    }
    let Some(format) = reader.format() else { bail!(reader.unknown_format()) };
    if let Some(why) = reader.objection_to_whole() {
        bail!("the log cannot be read as it is: {why}");
    }
    missing.extend(reader.missing());
    if !missing.is_empty() {
        bail!(job::request(&missing));
    }
    if !reader.has_reported() {
        let why = format!("the log has steps in the format of {}, but too few for its clock to time them", format.name);
        bail!(notes.iter().fold(why, |text, note| text + "; " + note));
    }
    if reader.has_died() {
        each(now, Input::Disconnect { connection })?;
    }
    check_peak(job, reader.precision(), settings)?;
    Ok(notes)
}

fn check_peak(job: &JobOptions, precision: Precision, settings: &Settings) -> anyhow::Result<()> {
    let (Some(name), None) = (&job.device, settings.peak_tflops) else { return Ok(()) };
    let table = PeakTable::with_custom(&settings.peaks)?;
    if table.find(name).and_then(|device| device.flops(precision)).is_none() {
        bail!(
            "--device: no {precision} peak is known for `{}`: see `mfud devices`, or give --peak-tflops",
            Printable(name)
        );
    }
    Ok(())
}

//! The segments in a folder, which several daemons may share. A file is known by its first line, not by its name.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::record::{Header, VERSION};
use crate::text::{Printable, decode, shortened};

const HEADER_BYTES: u64 = 4096;
/// Enough for a folder of jobs, each with a folder per node that holds a `.mfud`.
const FOLDER_LEVELS: usize = 4;

#[derive(Clone, Debug)]
pub struct Segment {
    pub path: PathBuf,
    pub(super) header: Header,
    pub(super) bytes: u64,
    pub(super) modified: SystemTime,
}

/// As much of a stream's first line as a header can take up.
pub fn first_line(stream: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    stream.take(HEADER_BYTES).read_until(b'\n', &mut line)?;
    Ok(line)
}

/// Whether a line begins a segment, of whatever version.
pub fn is_header(line: &[u8]) -> bool {
    !matches!(parse_header(line), Ok(None))
}

/// `None` for any other line, and an error for a header that this release cannot read.
pub(super) fn parse_header(line: &[u8]) -> anyhow::Result<Option<Header>> {
    // A line of UTF-16 may end in half a character.
    let value = serde_json::from_str::<Value>(decode(line).trim_end_matches(char::REPLACEMENT_CHARACTER)).ok();
    let Some(value) = value.filter(|value| value["type"] == "mfud_journal") else { return Ok(None) };
    ensure!(!line.contains(&0), "this journal was saved as UTF-16: convert it with `iconv -f UTF-16 -t UTF-8`");
    if value["v"] != VERSION {
        let (version, release) = (value["v"].to_string(), value["mfud"].as_str().unwrap_or("?"));
        bail!(
            "this is a journal of version {}, written by mfud {}, and mfud {} reads version {VERSION}: upgrade mfud",
            Printable(&shortened(&version, 32)),
            Printable(&shortened(release, 32)),
            env!("CARGO_PKG_VERSION")
        );
    }
    serde_json::from_value(value).map(Some).context("the journal's first line is damaged")
}

impl Segment {
    /// `None` for a file that is no segment.
    pub fn open(path: &Path) -> anyhow::Result<Option<Segment>> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let header = parse_header(&first_line(&mut BufReader::new(file))?)?;
        let (bytes, modified) = (metadata.len(), metadata.modified()?);
        Ok(header.map(|header| Segment { path: path.to_owned(), header, bytes, modified }))
    }

    /// The segments in a folder and the folders below it.
    pub fn under(folder: &Path) -> anyhow::Result<Vec<Segment>> {
        let mut segments = Vec::new();
        for path in candidates(folder, FOLDER_LEVELS)? {
            match Segment::open(&path) {
                Ok(segment) => segments.extend(segment),
                Err(_) if !path.exists() => {}
                Err(error) => return Err(error.context(path.display().to_string())),
            }
        }
        Ok(segments)
    }

    /// Puts each recording's segments in a row, the earliest recording first, and drops copies.
    pub(super) fn sort(segments: &mut Vec<Segment>) {
        let mut began: HashMap<String, f64> = HashMap::new();
        for Segment { header, .. } in &*segments {
            let time = began.entry(header.recording.clone()).or_insert(header.time);
            *time = time.min(header.time);
        }
        segments.sort_by(|a, b| {
            let by_start = began[&a.header.recording].total_cmp(&began[&b.header.recording]);
            // Of two copies of a segment, the longer was taken later.
            by_start.then_with(|| a.identity().cmp(&b.identity())).then(b.bytes.cmp(&a.bytes))
        });
        segments.dedup_by(|a, b| a.identity() == b.identity());
    }

    pub(super) fn is_being_written(&self) -> bool {
        File::open(&self.path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    fn identity(&self) -> (&str, u64) {
        (&self.header.recording, self.header.segment)
    }
}

/// The segments of a daemon's own folder that it can read.
pub(super) fn readable(folder: &Path) -> Vec<Segment> {
    let paths = candidates(folder, 0).unwrap_or_default();
    paths.iter().filter_map(|path| Segment::open(path).ok()?).collect()
}

/// Deletes the oldest segments until the rest come to `bytes` or less. Those in use stay, as does every other file.
pub(super) fn trim(folder: &Path, bytes: u64, current: &Path) -> io::Result<()> {
    let mut segments = readable(folder);
    segments.sort_by(|a, b| (a.modified, a.identity()).cmp(&(b.modified, b.identity())));
    let mut total: u64 = segments.iter().map(|segment| segment.bytes).sum();
    for segment in segments {
        if total > bytes && segment.path != current && !segment.is_being_written() {
            match fs::remove_file(&segment.path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => total -= segment.bytes,
            }
        }
    }
    Ok(())
}

fn candidates(folder: &Path, levels: usize) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        if levels > 0 && entry.file_type()?.is_dir() {
            // A mounted volume has a `lost+found` that only root may read.
            paths.extend(candidates(&path, levels - 1).unwrap_or_default());
        } else if path.extension().is_some_and(|extension| extension == "jsonl") && path.is_file() {
            paths.push(path);
        }
    }
    Ok(paths)
}

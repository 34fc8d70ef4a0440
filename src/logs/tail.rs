//! The growing end of a file, through rotation and truncation.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::Duration;

use super::reader::CHUNK_BYTES;

/// How much of what a file already holds is read. That is enough for a baseline, and spares the sinks the rest.
const BACKLOG_BYTES: u64 = 4 << 20;
/// Several lines, since the ends of lines are much alike.
const REMEMBERED_BYTES: usize = 1024;

pub struct Tail {
    path: PathBuf,
    /// Kept open for what is written to it after it has lost its name.
    file: Option<File>,
    offset: u64,
    /// The bytes before `offset`. They tell whether a file is the one that was being read, which neither its inode nor
    /// its size does once it has been rewritten or copied into place.
    remembered: Vec<u8>,
}

pub enum Growth {
    Bytes(Vec<u8>),
    /// The path holds another text now, whose bytes come next.
    Replaced,
    Nothing,
}

impl Tail {
    pub fn new(path: PathBuf) -> Tail {
        Tail { path, file: None, offset: 0, remembered: Vec::new() }
    }

    pub fn next(&mut self) -> io::Result<Growth> {
        let intact = self.file.take_if(|file| holds(file, self.offset, &self.remembered));
        let was_truncated = intact.is_none();
        if let Some(file) = intact {
            let bytes = self.read(&file);
            self.file = Some(file);
            if let Ok(Growth::Bytes(_)) = bytes {
                return bytes;
            }
        }
        // Opening anew is also what makes a network file system look for changes.
        let file = self.open()?;
        let size = file.metadata()?.len();
        if self.file.is_some() && holds(&file, self.offset, &self.remembered) {
            let growth = self.read(&file);
            self.file = Some(file);
            return growth;
        }
        if size == 0 {
            // After a rotation the writer may go on with the old file until it opens the new one.
            self.file.take_if(|_| was_truncated);
            return Ok(Growth::Nothing);
        }
        (self.file, self.offset) = (Some(file), size.saturating_sub(BACKLOG_BYTES));
        self.remembered.clear();
        Ok(Growth::Replaced)
    }

    /// How long ago the file was last written.
    pub fn age(&self) -> Option<Duration> {
        self.file.as_ref()?.metadata().ok()?.modified().ok()?.elapsed().ok()
    }

    fn open(&self) -> io::Result<File> {
        // Opening a pipe would otherwise wait for its writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.path)?;
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
    }

    fn read(&mut self, file: &File) -> io::Result<Growth> {
        let mut bytes = vec![0; CHUNK_BYTES];
        let length = file.read_at(&mut bytes, self.offset)?;
        bytes.truncate(length);
        self.offset += length as u64;
        self.remembered.extend_from_slice(&bytes[length.saturating_sub(REMEMBERED_BYTES)..]);
        self.remembered.drain(..self.remembered.len().saturating_sub(REMEMBERED_BYTES));
        Ok(if bytes.is_empty() { Growth::Nothing } else { Growth::Bytes(bytes) })
    }
}

/// Whether `bytes` stand just before `offset` in `file`.
fn holds(file: &File, offset: u64, bytes: &[u8]) -> bool {
    let mut found = vec![0; bytes.len()];
    file.read_exact_at(&mut found, offset - bytes.len() as u64).is_ok() && found == bytes
}

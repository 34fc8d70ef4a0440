//! Hands a large JSON document to serde_json one value at a time.
//!
//! serde_json reads a slice several times as fast as a stream, of which it takes each byte by itself. So the values
//! are parsed from a window that moves along the stream, and only the punctuation between them is passed over here.

use std::io::{self, Read};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{MAX_EVENT_BYTES, Problem};
use crate::text;

const CHUNK_BYTES: usize = 256 << 10;

pub struct Window<'a> {
    source: &'a mut dyn Read,
    bytes: Vec<u8>,
    /// Of `bytes`, those that have been used.
    used: usize,
    is_at_end: bool,
    /// The line breaks before `bytes`.
    lines: usize,
}

/// The value at the start of `bytes`, with its length.
pub fn first<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<serde_json::Result<(T, usize)>> {
    let mut values = serde_json::Deserializer::from_slice(bytes).into_iter();
    Some(values.next()?.map(|value| (value, values.byte_offset())))
}

pub fn unreadable(error: io::Error) -> Problem {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Problem::CutShort,
        io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => Problem::Damaged(error.to_string()),
        _ => Problem::Unreadable(error),
    }
}

impl<'a> Window<'a> {
    /// Starts after a byte-order mark.
    pub fn new(source: &'a mut dyn Read) -> Result<Window<'a>, Problem> {
        let mut window = Window { source, bytes: Vec::new(), used: 0, is_at_end: false, lines: 0 };
        window.advance()?;
        window.used = if window.bytes.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
        Ok(window)
    }

    /// Drops what has been used, and at least doubles the rest.
    fn advance(&mut self) -> Result<(), Problem> {
        if self.is_at_end {
            return Err(Problem::CutShort);
        }
        self.lines = self.line() - 1;
        self.bytes.drain(..std::mem::take(&mut self.used));
        if self.bytes.len() as u64 >= MAX_EVENT_BYTES {
            return Err(Problem::TooLarge { limit: MAX_EVENT_BYTES, what: "bytes in one event" });
        }
        let wanted = self.bytes.len().max(CHUNK_BYTES);
        self.is_at_end = self.source.take(wanted as u64).read_to_end(&mut self.bytes).map_err(unreadable)? < wanted;
        Ok(())
    }

    fn line(&self) -> usize {
        self.lines + memchr::memchr_iter(b'\n', &self.bytes[..self.used]).count() + 1
    }

    pub fn damage(&self, what: &str) -> Problem {
        Problem::Damaged(format!("{what} at line {}", self.line()))
    }

    /// The next byte that is no white space, if there is any.
    pub fn peek(&mut self) -> Result<Option<u8>, Problem> {
        loop {
            let rest = self.bytes[self.used..].trim_ascii_start();
            self.used = self.bytes.len() - rest.len();
            if !rest.is_empty() || self.is_at_end {
                return Ok(rest.first().copied());
            }
            self.advance()?;
        }
    }

    /// Passes over the next byte, which must be one of `marks`.
    pub fn mark(&mut self, marks: &str) -> Result<u8, Problem> {
        let next = self.peek()?.ok_or(Problem::CutShort)?;
        if !marks.as_bytes().contains(&next) {
            return Err(self.damage(&format!("expected one of `{marks}`")));
        }
        self.used += 1;
        Ok(next)
    }

    /// Calls `each` at the start of each member of a list, `[]`, or of an object, `{}`.
    pub fn members(
        &mut self,
        brackets: &str,
        mut each: impl FnMut(&mut Self) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let (opening, closing) = brackets.split_at(1);
        let after_member = format!(",{closing}");
        self.mark(opening)?;
        if self.peek()? == closing.bytes().next() {
            return self.mark(closing).map(drop);
        }
        loop {
            each(self)?;
            if self.mark(&after_member)? != b',' {
                return Ok(());
            }
        }
    }

    /// `parse` is as [`first`], for a value that borrows. It is called again, with more bytes, while they end too soon.
    pub fn borrowed<T>(
        &mut self,
        mut parse: impl FnMut(&[u8]) -> Option<serde_json::Result<(T, usize)>>,
    ) -> Result<T, Problem> {
        loop {
            // To serde_json, a number that breaks off after its sign, point or `e` is invalid, not unfinished.
            let rest = &self.bytes[self.used..];
            let unfinished = rest.iter().rev().take_while(|byte| b"-+.eE".contains(byte)).count();
            match parse(&rest[..rest.len() - unfinished]) {
                Some(Ok((value, length))) => {
                    self.used += length;
                    return Ok(value);
                }
                Some(Err(error)) if !error.is_eof() => {
                    let (message, line) = (error.to_string(), self.line() + error.line().saturating_sub(1));
                    let what = message.rsplit_once(" at line ").map_or(&*message, |(what, _)| what);
                    return Err(Problem::Damaged(format!("{} at line {line}", text::shortened(what, 200))));
                }
                _ => self.advance()?,
            }
        }
    }

    pub fn value<T: DeserializeOwned>(&mut self) -> Result<T, Problem> {
        // A number that ends with the window may go on.
        self.borrowed(|bytes| first(bytes).filter(|found| !matches!(found, Ok((_, length)) if *length == bytes.len())))
    }
}

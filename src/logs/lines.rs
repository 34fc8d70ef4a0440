//! From a log's bytes to plain lines, however the bytes are cut into pieces.
//!
//! Every format is recognised by ASCII alone, so any other character becomes `?`.

use anstream::adapter::StripBytes;
use encoding_rs::{Decoder, UTF_8};

/// The rest of a longer line is dropped.
const LINE_BYTES: usize = 16 << 10;

pub struct Lines {
    /// Reads UTF-8, or what a byte-order mark says.
    decoder: Decoder,
    /// Removes a terminal's escape codes and control characters.
    escapes: StripBytes,
    line: String,
    /// Where the `[` stands that is still open.
    bracket: Option<usize>,
}

impl Default for Lines {
    fn default() -> Lines {
        Lines { decoder: UTF_8.new_decoder(), escapes: StripBytes::new(), line: String::new(), bracket: None }
    }
}

impl Lines {
    /// Passes on each line that `bytes` complete, with a space in place of its end. A line that was cut short lacks
    /// that space, so a number at its very end is not taken for whole.
    pub fn push(&mut self, bytes: &[u8], mut each: impl FnMut(&str)) {
        let mut text = String::with_capacity(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        _ = self.decoder.decode_to_string(bytes, &mut text, false);
        for byte in text.chars().map(ascii) {
            if byte == b'\n' || self.escapes.strip_next(&[byte]).next().is_some() && self.append(byte) {
                if !self.line.is_empty() && self.line.len() < LINE_BYTES {
                    self.line.push(' ');
                }
                self.flush(&mut each);
            }
        }
    }

    /// Passes on the line that has no end. An escape code that is unfinished ends with its line.
    pub fn flush(&mut self, mut each: impl FnMut(&str)) {
        if !self.line.is_empty() {
            each(&self.line);
        }
        self.line.clear();
        (self.escapes, self.bracket) = (StripBytes::new(), None);
    }

    /// Returns whether `byte` closes a progress bar, which has no line end until it is drawn again, or an object in a
    /// long line: minified JSON has no line ends at all.
    fn append(&mut self, byte: u8) -> bool {
        if self.line.len() >= LINE_BYTES {
            return false;
        }
        self.line.push(char::from(byte));
        match byte {
            b'[' => self.bracket = Some(self.line.len()),
            b']' => {
                let inside = self.bracket.take().map_or("", |start| &self.line[start..]);
                return inside.contains("it/s") || inside.contains("s/it");
            }
            b'}' => return self.line.len() > LINE_BYTES / 2,
            _ => {}
        }
        false
    }
}

fn ascii(character: char) -> u8 {
    match character {
        '\r' => b'\n',
        // A log that was copied from a browser has no-break spaces.
        '\t' | '\u{a0}' => b' ',
        ..='\x7f' => character as u8,
        _ => b'?',
    }
}

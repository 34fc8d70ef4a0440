//! From a log's bytes to plain lines, however the bytes are cut into pieces.
//!
//! Every format is recognised by ASCII alone, so nothing is decoded: NUL bytes are dropped, which turns UTF-16 into
//! ASCII even in a file that changes its encoding halfway, and any other byte beyond ASCII becomes `?`.

/// The rest of a longer line is dropped.
const LINE_BYTES: usize = 16 << 10;

#[derive(Debug, Default)]
pub struct Lines {
    line: String,
    escape: Escape,
    /// Where the `[` stands that is still open.
    bracket: Option<usize>,
}

/// How far into a terminal's escape sequence the text is.
#[derive(Clone, Copy, Debug, Default)]
enum Escape {
    #[default]
    Outside,
    Begun,
    /// After `ESC [`: a colour, or a move of the cursor.
    Control,
    /// After `ESC ]`: a title, or a link.
    Command,
}

impl Lines {
    /// Passes on each line that `bytes` complete, with a space in place of its end. A line that was cut short lacks
    /// that space, so a number at its very end is not taken for whole.
    pub fn push(&mut self, bytes: &[u8], mut each: impl FnMut(&str)) {
        for &byte in bytes {
            if self.take(byte) {
                if !self.line.is_empty() && self.line.len() < LINE_BYTES {
                    self.line.push(' ');
                }
                self.flush(&mut each);
            }
        }
    }

    /// Passes on the line that has no end.
    pub fn flush(&mut self, mut each: impl FnMut(&str)) {
        if !self.line.is_empty() {
            each(&self.line);
        }
        self.line.clear();
        (self.escape, self.bracket) = (Escape::Outside, None);
    }

    /// Returns whether `byte` ends the line.
    fn take(&mut self, byte: u8) -> bool {
        match (self.escape, byte) {
            (_, b'\n' | b'\r') => return true,
            (_, 0) => {}
            (_, 0x1b) => self.escape = Escape::Begun,
            (Escape::Outside, _) => return self.append(byte),
            (Escape::Begun, b'[') => self.escape = Escape::Control,
            (Escape::Begun, b']') => self.escape = Escape::Command,
            (Escape::Begun, b' '..=b'/') | (Escape::Control, b' '..=b'?') => {}
            (Escape::Command, byte) if byte != 0x07 => {}
            _ => self.escape = Escape::Outside,
        }
        false
    }

    /// Returns whether `byte` closes a progress bar, which has no line end until it is drawn again.
    fn append(&mut self, byte: u8) -> bool {
        if self.line.len() >= LINE_BYTES {
            return false;
        }
        self.line.push(match byte {
            b' '..=b'~' => char::from(byte),
            // The two bytes of a no-break space, which logs gain on their way through a browser.
            0xc2 => return false,
            0xa0 | b'\t' => ' ',
            _ => '?',
        });
        match byte {
            b'[' => self.bracket = Some(self.line.len()),
            b']' => {
                let inside = self.bracket.take().map_or("", |start| &self.line[start..]);
                return inside.contains("it/s") || inside.contains("s/it");
            }
            _ => {}
        }
        false
    }
}

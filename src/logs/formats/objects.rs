//! Finds JSON objects in a log's lines, however they are laid out: one to a line, all in one, or each over many.
//!
//! A JSON parser would not do: Python writes `NaN`, and a file that is followed has no end yet.

use std::collections::VecDeque;

/// Beyond this depth the outermost object is forgotten, so braces that never close cost nothing.
const DEEPEST: usize = 8;
/// The rest of a longer object is dropped.
const OBJECT_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Objects {
    /// The text so far of those that are open, the outermost first.
    open: VecDeque<String>,
}

impl Objects {
    /// The objects that `line` closes, each as one line, without the objects inside it.
    pub fn closed_by(&mut self, line: &str) -> Vec<String> {
        let mut closed = Vec::new();
        let start = if self.open.is_empty() { line.find('{').unwrap_or(line.len()) } else { 0 };
        for character in line[start..].chars() {
            if character == '{' {
                if self.open.len() == DEEPEST {
                    self.open.pop_front();
                }
                self.open.push_back(String::new());
            }
            if let Some(text) = self.open.back_mut().filter(|text| text.len() < OBJECT_BYTES) {
                if character == ':' {
                    text.truncate(text.trim_end().len());
                }
                text.push(character);
            }
            if character == '}' {
                closed.extend(self.open.pop_back());
            }
        }
        closed
    }
}

/// Each key with its value. As a line does, it ends in a space that shows its last number to be whole, unless it was cut.
pub fn members(object: &str) -> Vec<String> {
    let mut is_quoted = false;
    let members = object.split_inclusive(|character| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    });
    members.map(|member| member.strip_suffix(',').map_or_else(|| member.into(), |whole| format!("{whole} "))).collect()
}

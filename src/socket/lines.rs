//! Cuts a byte stream into lines, in bounded memory.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::protocol::{Fault, Rejection, limits};

/// What each connection may hold of an unfinished line, whatever the others do. A config is rarely longer.
const OWN_BYTES: usize = 32 << 10;
/// What all connections together may hold beyond that.
const SHARED_BYTES: usize = 40 << 20;

#[derive(Clone)]
pub struct Budget(Arc<Semaphore>);

impl Default for Budget {
    fn default() -> Self {
        Budget(Arc::new(Semaphore::new(SHARED_BYTES)))
    }
}

pub struct Lines {
    budget: Budget,
    unfinished: Vec<u8>,
    borrowed: Option<OwnedSemaphorePermit>,
    /// The rest of a refused line is still arriving.
    skipping: bool,
}

impl Lines {
    pub fn new(budget: Budget) -> Lines {
        Lines { budget, unfinished: Vec::new(), borrowed: None, skipping: false }
    }

    /// Takes `input` up to its first newline, or all of it, and passes a line that this completes to `read`.
    /// A line is refused as soon as it is too long, not when it ends.
    pub fn take(
        &mut self,
        input: &mut &[u8],
        read: impl FnOnce(&[u8]) -> Result<(), Rejection>,
    ) -> Result<(), Rejection> {
        let newline = memchr::memchr(b'\n', input);
        let piece = &input[..newline.unwrap_or(input.len())];
        *input = &input[newline.map_or(input.len(), |at| at + 1)..];
        if self.skipping {
            self.skipping = newline.is_none();
            return Ok(());
        }
        if newline.is_some() && self.unfinished.is_empty() {
            return read(piece);
        }
        let outcome = match self.keep(piece) {
            Ok(()) if newline.is_none() => return Ok(()),
            Ok(()) => read(&self.unfinished),
            Err(rejection) => Err(rejection),
        };
        (self.unfinished, self.borrowed, self.skipping) = (Vec::new(), None, newline.is_none());
        outcome
    }

    /// What the stream ended in, without a newline.
    pub fn rest(&self) -> &[u8] {
        &self.unfinished
    }

    fn keep(&mut self, piece: &[u8]) -> Result<(), Rejection> {
        let length = self.unfinished.len() + piece.len();
        if length > limits::LINE_BYTES {
            return Err(Fault::TooLong.because("the line is too long: a line may have at most 4 MiB"));
        }
        let more = length.saturating_sub(OWN_BYTES.max(self.unfinished.len()));
        if more > 0 {
            let permit = self.budget.0.clone().try_acquire_many_owned(more as u32).map_err(|_| {
                Fault::Limit.because("too many long lines are unfinished at once: together they may hold 40 MiB")
            })?;
            match &mut self.borrowed {
                Some(borrowed) => borrowed.merge(permit),
                None => self.borrowed = Some(permit),
            }
        }
        self.unfinished.extend_from_slice(piece);
        Ok(())
    }
}

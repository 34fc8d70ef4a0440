//! Standard error that is never waited for: a pipe that nobody reads must not stop the thread that ingests.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::text::grouped;

static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Takes one line with each write. A line for which there is no room is dropped, and the next one says so.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut stderr = io::stderr().lock();
        // A pipe that has any room takes this much without blocking.
        let mut offer =
            |text: &[u8]| text.chunks(libc::PIPE_BUF).all(|piece| has_room() && stderr.write_all(piece).is_ok());
        let dropped = DROPPED.load(Ordering::Relaxed);
        if dropped > 0
            && offer(format!("standard error was full; log lines dropped: {}\n", grouped(dropped)).as_bytes())
        {
            DROPPED.store(0, Ordering::Relaxed);
        }
        if !offer(line) {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn has_room() -> bool {
    let mut wanted = libc::pollfd { fd: libc::STDERR_FILENO, events: libc::POLLOUT, revents: 0 };
    // SAFETY: the pointer is to one `pollfd`, which outlives the call.
    unsafe { libc::poll(&mut wanted, 1, 0) };
    wanted.revents & libc::POLLOUT != 0
}

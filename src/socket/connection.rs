//! One rank's connection: lines in, replies out.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::{mpsc, watch};
use tokio::task::{coop, yield_now};

use super::lines::{Budget, Lines};
use crate::hub::{Hub, Line, Outbox};
use crate::ledger::{ConnectionId, Input};
use crate::protocol::{self, Rejection};

const READ_BYTES: usize = 8 << 10;
/// More than a socket holds. What has piled up is read in one turn: otherwise the rank's next connection could take
/// over before the last reports of this one were read, or say its hello first and be taken over in turn.
const BACKLOG_BYTES: usize = 256 << 10;
/// For the last replies to a rank that has stopped sending.
const FLUSH_WITHIN: Duration = Duration::from_millis(200);

pub async fn serve(mut stream: UnixStream, hub: Hub, budget: Budget, mut stop: watch::Receiver<bool>) {
    let (outbox, replies) = Outbox::new();
    let connection = Connection { id: hub.connect(Some(outbox.clone())), hub, outbox };
    let descriptor = stream.as_raw_fd();
    let (reader, writer) = stream.split();
    let mut writing = pin!(write(writer, replies));
    tokio::select! {
        biased;
        () = connection.outbox.dismissal() => {}
        () = coop::unconstrained(connection.read(reader, Lines::new(budget), writing.as_mut())) => {}
        () = cut_off(descriptor, &mut stop) => {}
    }
    drop(connection);
    _ = tokio::time::timeout(FLUSH_WITHIN, writing).await;
}

struct Connection {
    id: ConnectionId,
    hub: Hub,
    outbox: Outbox,
}

impl Connection {
    /// Also drives `writing`, which lasts as long as the outbox. Only this decides when other connections have a turn.
    async fn read(&self, mut reader: ReadHalf<'_>, mut lines: Lines, mut writing: Pin<&mut impl Future<Output = ()>>) {
        let mut unbroken_bytes = 0_usize;
        loop {
            let count = poll_fn(|context| {
                // On the stack, so that a connection that waits holds no buffer.
                let mut space = [MaybeUninit::uninit(); READ_BYTES];
                let mut buffer = ReadBuf::uninit(&mut space);
                if Pin::new(&mut reader).poll_read(context, &mut buffer).is_pending() {
                    return writing.as_mut().poll(context).map(|()| 0);
                }
                let mut input = buffer.filled();
                while !input.is_empty() {
                    self.answer(lines.take(&mut input, |line| self.submit(line)));
                    // A rank that reads its replies loses none to a burst of its own lines.
                    if self.outbox.is_half_full() {
                        _ = writing.as_mut().poll(context);
                    }
                }
                Poll::Ready(buffer.filled().len())
            });
            // An error reads nothing, as the end of the stream does.
            let count @ 1.. = count.await else { break };
            // A short read has emptied the socket, so the next one waits. A rank that floods takes turns with the others.
            unbroken_bytes = if count == READ_BYTES { unbroken_bytes.saturating_add(count) } else { 0 };
            if unbroken_bytes >= BACKLOG_BYTES {
                poll_once(writing.as_mut()).await;
                yield_now().await;
            }
        }
        self.answer(self.submit(lines.rest()));
    }

    fn submit(&self, line: &[u8]) -> Result<(), Rejection> {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        self.hub.submit(&Input::Message { connection: self.id, message: protocol::parse(line)? })
    }

    fn answer(&self, outcome: Result<(), Rejection>) {
        if let Err(rejection) = outcome {
            self.hub.health().reject(&rejection);
            self.outbox.send_error(&rejection);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.hub.disconnect(self.id);
    }
}

/// Ends with the connection's outbox. A rank that has closed its end may still have lines waiting to be read.
async fn write(mut writer: WriteHalf<'_>, mut replies: mpsc::Receiver<Line>) {
    while let Some(line) = replies.recv().await {
        _ = writer.write_all(&line).await;
    }
}

/// Lets `future` do what it can at once.
async fn poll_once(mut future: Pin<&mut impl Future>) {
    poll_fn(|context| Poll::Ready(future.as_mut().poll(context).is_ready())).await;
}

/// At shutdown, takes no more from the rank. What it has sent can still be read, and then the stream ends.
async fn cut_off(descriptor: RawFd, stop: &mut watch::Receiver<bool>) {
    _ = stop.wait_for(|stopping| *stopping).await;
    // SAFETY: `shutdown` takes no pointers, and the stream that owns the descriptor outlives this future.
    unsafe { libc::shutdown(descriptor, libc::SHUT_RD) };
    std::future::pending().await
}

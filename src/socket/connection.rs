//! One rank's connection: lines in, replies out.

use std::os::fd::{AsRawFd, RawFd};
use std::pin::{Pin, pin};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::{mpsc, watch};
use tokio::task::{coop, yield_now};

use super::descriptors;
use super::lines::{Budget, Lines};
use super::recordings::Recordings;
use super::stacks::Stacks;
use super::traces::Traces;
use crate::hub::{Hub, Line, Outbox};
use crate::ledger::{ConnectionId, Input};
use crate::protocol::{self, Message, Rejection, Request};

const READ_BYTES: usize = 8 << 10;
/// More than a socket holds. What has piled up is read in one turn: otherwise the rank's next connection could take
/// over before the last reports of this one were read, or say its hello first and be taken over in turn.
const BACKLOG_BYTES: usize = 256 << 10;
/// For the last replies to a rank that has stopped sending.
const FLUSH_WITHIN: Duration = Duration::from_millis(200);

pub async fn serve(
    mut stream: UnixStream,
    hub: Hub,
    budget: Budget,
    stacks: Stacks,
    recordings: Recordings,
    traces: Traces,
    mut stop: watch::Receiver<bool>,
) {
    let (outbox, replies) = Outbox::new(stream.peer_cred().ok().map(|peer| peer.uid()));
    let id = hub.connect(Some(outbox.clone()));
    let connection = Connection { id, hub: hub.clone(), outbox, stacks, recordings, handover: Mutex::default() };
    let Some(request) = connection.converse(&mut stream, replies, budget, &mut stop).await else { return };
    // Boxed, or every connection would hold room for it.
    let tracing = Box::pin(async {
        match request {
            Request::Profile(wish) => traces.conduct(stream, &hub, wish).await,
            Request::Tracer(tracer) => traces.relay(stream, tracer).await,
            Request::Accept { .. } | Request::Runs => {}
        }
    });
    tokio::select! {
        () = tracing => {}
        _ = stop.wait_for(|stopping| *stopping) => {}
    }
}

struct Connection {
    id: ConnectionId,
    hub: Hub,
    outbox: Outbox,
    stacks: Stacks,
    recordings: Recordings,
    /// A request that takes the connection over. Its sender says no more until it has an answer.
    handover: Mutex<Option<Request>>,
}

impl Connection {
    /// Takes lines to the end of the stream, or up to a request that takes the connection over.
    async fn converse(
        self,
        stream: &mut UnixStream,
        replies: mpsc::Receiver<Line>,
        budget: Budget,
        stop: &mut watch::Receiver<bool>,
    ) -> Option<Request> {
        let descriptor = stream.as_raw_fd();
        let (reader, writer) = stream.split();
        let mut writing = pin!(write(writer, replies));
        tokio::select! {
            biased;
            () = self.outbox.dismissal() => {}
            () = coop::unconstrained(self.read(reader, Lines::new(budget), writing.as_mut())) => {}
            () = cut_off(descriptor, stop) => {}
        }
        let handover = self.handover.lock().take();
        drop(self);
        _ = tokio::time::timeout(FLUSH_WITHIN, writing).await;
        handover
    }

    /// Reads to the end of the stream, and drives `writing` meanwhile. It runs `unconstrained`, so the runtime does not
    /// interrupt it: other connections get a turn only when the socket is empty, or after [`BACKLOG_BYTES`].
    async fn read(&self, mut reader: ReadHalf<'_>, mut lines: Lines, mut writing: Pin<&mut impl Future<Output = ()>>) {
        let (mut buffer, mut unbroken_bytes) = (vec![0; READ_BYTES], 0_usize);
        let mut is_first = true;
        loop {
            let count = tokio::select! {
                biased;
                count = self.receive(&mut reader, &mut buffer, std::mem::take(&mut is_first)) => count,
                () = &mut writing => break,
            };
            let Ok(count @ 1..) = count else { break };
            let mut input = &buffer[..count];
            while !input.is_empty() {
                self.answer(lines.take(&mut input, |line| self.submit(line)));
                if self.handover.lock().is_some() {
                    return;
                }
                // A rank that reads its replies loses none to a burst of its own lines.
                if self.outbox.is_half_full() {
                    write_what_fits(writing.as_mut()).await;
                }
            }
            // A short read has emptied the socket, so the next one waits. A rank that floods takes turns with the others.
            unbroken_bytes = if count == READ_BYTES { unbroken_bytes.saturating_add(count) } else { 0 };
            if unbroken_bytes >= BACKLOG_BYTES {
                write_what_fits(writing.as_mut()).await;
                yield_now().await;
            }
        }
        self.answer(self.submit(lines.rest()));
    }

    /// Only a connection's first bytes may bring descriptors. The kernel closes any that come later.
    async fn receive(&self, reader: &mut ReadHalf<'_>, buffer: &mut [u8], is_first: bool) -> std::io::Result<usize> {
        if !is_first {
            return reader.read(buffer).await;
        }
        let (count, descriptors) = descriptors::receive(reader.as_ref(), buffer).await?;
        self.stacks.offer(self.id, descriptors);
        Ok(count)
    }

    fn submit(&self, line: &[u8]) -> Result<(), Rejection> {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        match protocol::parse(line) {
            Ok(Message::Recording(recording)) => {
                self.recordings.answer(recording, line.len(), self.hub.clone(), self.outbox.clone());
                Ok(())
            }
            Ok(message) => self.hub.submit(&Input::Message { connection: self.id, message }),
            Err(rejection) => self.grant(Request::parse(line).ok_or(rejection)?),
        }
    }

    fn grant(&self, request: Request) -> Result<(), Rejection> {
        match &request {
            Request::Accept { run } => {
                self.hub.permit(&self.outbox, run)?;
                self.hub.submit(&Input::Accept { run: run.as_str().into() })?;
                self.outbox.send_done();
            }
            Request::Runs => self.outbox.send_runs(&self.hub.with_ledger(|ledger, _| ledger.live_runs())),
            Request::Profile(wish) => {
                self.hub.permit(&self.outbox, &wish.run)?;
                wish.check()?;
                *self.handover.lock() = Some(request);
            }
            Request::Tracer(_) => *self.handover.lock() = Some(request),
        }
        Ok(())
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
        self.stacks.forget(self.id);
        self.hub.disconnect(self.id);
    }
}

/// Ends with the connection's outbox. A rank that has closed its end may still have lines waiting to be read.
async fn write(mut writer: WriteHalf<'_>, mut replies: mpsc::Receiver<Line>) {
    while let Some(line) = replies.recv().await {
        _ = writer.write_all(&line).await;
    }
}

/// Writes the replies that the socket takes at once, without giving other connections a turn.
async fn write_what_fits(writing: Pin<&mut impl Future<Output = ()>>) {
    tokio::select! {
        biased;
        () = writing => {}
        () = std::future::ready(()) => {}
    }
}

/// At shutdown, takes no more from the rank. What it has sent can still be read, and then the stream ends.
async fn cut_off(descriptor: RawFd, stop: &mut watch::Receiver<bool>) {
    _ = stop.wait_for(|stopping| *stopping).await;
    // SAFETY: `shutdown` takes no pointers, and the stream that owns the descriptor outlives this future.
    unsafe { libc::shutdown(descriptor, libc::SHUT_RD) };
    std::future::pending().await
}

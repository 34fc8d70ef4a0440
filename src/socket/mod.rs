//! The Unix socket that ranks report to.

mod connection;
mod descriptors;
mod file;
mod lines;
mod recordings;
mod stacks;
mod traces;

use std::io::Write;
use std::time::Duration;

pub use file::{Socket, default_socket_path};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use crate::hub::{Hub, error_line};
use crate::protocol::{Fault, limits};

const CHECK_SOCKET_EVERY: Duration = Duration::from_secs(1);
/// After a failed `accept`, usually for want of file descriptors, which retrying at once would not cure.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Accepts ranks' connections.
pub struct Server {
    stopping: watch::Sender<bool>,
    task: JoinHandle<()>,
}

impl Server {
    /// Connections beyond the `most` are refused.
    pub fn start(socket: Socket, hub: Hub, most: usize) -> Server {
        let (stopping, stop) = watch::channel(false);
        // A daemon that is short of files keeps them for connections.
        let stacks =
            stacks::Stacks::start(&hub, if most < limits::CONNECTIONS { 16 } else { limits::RANKS_WITH_STACKS });
        let connections = Connections {
            hub,
            stacks,
            stop,
            most,
            tasks: JoinSet::new(),
            budget: <_>::default(),
            recordings: <_>::default(),
            traces: <_>::default(),
        };
        Server { stopping, task: tokio::spawn(connections.serve(socket)) }
    }

    /// Removes the socket, and returns when all that was sent has been read.
    pub async fn stop(self) {
        self.stopping.send_replace(true);
        _ = self.task.await;
    }
}

struct Connections {
    hub: Hub,
    stop: watch::Receiver<bool>,
    most: usize,
    tasks: JoinSet<()>,
    budget: lines::Budget,
    stacks: stacks::Stacks,
    recordings: recordings::Recordings,
    traces: traces::Traces,
}

impl Connections {
    async fn serve(mut self, mut socket: Socket) {
        let mut check = tokio::time::interval(CHECK_SOCKET_EVERY);
        check.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                accepted = socket.accept() => match accepted {
                    Ok(stream) => self.admit(stream),
                    Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
                },
                Some(_) = self.tasks.join_next() => {}
                _ = check.tick() => socket.restore().await,
                _ = self.stop.changed() => break,
            }
        }
        socket.close().for_each(|stream| self.admit(stream));
        self.tasks.join_all().await;
    }

    fn admit(&mut self, stream: UnixStream) {
        while self.tasks.try_join_next().is_some() {}
        if self.tasks.len() < self.most {
            self.tasks.spawn(connection::serve(
                stream,
                self.hub.clone(),
                self.budget.clone(),
                self.stacks.clone(),
                self.recordings.clone(),
                self.traces.clone(),
                self.stop.clone(),
            ));
            return;
        }
        let cause = if self.most < limits::CONNECTIONS { ": raise its hard limit on open files" } else { "" };
        let rejection = Fault::Limit.because(format!("this daemon takes at most {} connections{cause}", self.most));
        self.hub.health().reject(&rejection);
        // The buffer of a new socket has room for one line.
        _ = stream.into_std().and_then(|mut stream| stream.write_all(&error_line(&rejection)));
    }
}

//! A simulated job that reports to the daemon over its socket, as real ranks do, and its simulated GPUs.

mod gpus;
mod story;

use std::io;
use std::time::Duration;

use story::Job;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep_until};

use crate::daemon::Daemon;
use crate::hub::Hub;
use crate::ledger::{DeviceSample, Input};
use crate::protocol::{Device, Hello, Message};

const RUN: &str = "simulated-llama-8b";
const READINGS_LAST: Duration = Duration::from_secs(10);

/// Plays the story in real time until `stop`, and then says goodbye.
pub async fn play(daemon: &Daemon, stop: impl Future<Output = ()>) -> io::Result<()> {
    let mut ranks = Vec::new();
    for rank in 0..story::RANKS {
        let mut stream = UnixStream::connect(&daemon.socket).await?;
        send(&mut stream, Message::Hello(Box::new(hello(rank)))).await?;
        ranks.push(stream);
    }
    let (mut job, mut due, mut seconds) = (Job::new(), Instant::now(), 0.0);
    let mut stop = std::pin::pin!(stop);
    loop {
        // Before the reports, so that a window that they close holds the readings of its last step.
        post_readings(&daemon.hub, &job, seconds);
        for (stream, report) in ranks.iter_mut().zip(&job.reports) {
            send(stream, Message::Step(report.clone())).await?;
        }
        seconds = job.advance();
        // After a stall the job catches up step by step, since readings would overtake a burst of reports.
        let length = Duration::from_secs_f64(seconds);
        due = (due + length).max(Instant::now() + length / 2);
        tokio::select! {
            () = sleep_until(due) => {}
            () = &mut stop => break,
        }
    }
    for stream in &mut ranks {
        send(stream, Message::Bye).await?;
    }
    Ok(())
}

fn post_readings(hub: &Hub, job: &Job, seconds: f64) {
    let readings: Vec<_> =
        job.loads.iter().enumerate().map(|(index, load)| gpus::read(index, *load, seconds)).collect();
    _ = hub.submit(&Input::Devices(readings.iter().map(DeviceSample::from).collect()));
    hub.board().post_simulated(readings, READINGS_LAST);
}

fn hello(rank: usize) -> Hello {
    Hello {
        rank: rank as u32,
        world_size: story::RANKS as u32,
        log_every: story::LOG_EVERY,
        model: Some("llama-3.1-8b".into()),
        seq_len: Some(story::SEQ_LEN),
        device: Device {
            name: Some("NVIDIA H100 80GB HBM3".into()),
            uuid: Some(gpus::uuid(rank)),
            ..Device::default()
        },
        simulated: true,
        ..Hello::new(RUN)
    }
}

async fn send(stream: &mut UnixStream, message: Message) -> io::Result<()> {
    let mut line = serde_json::to_vec(&message)?;
    line.push(b'\n');
    stream.write_all(&line).await
}

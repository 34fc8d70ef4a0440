//! A simulated job that reports to the daemon over its socket, as real ranks do.

mod story;

use std::io;
use std::path::Path;
use std::time::Duration;

use story::Job;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep_until};

use crate::protocol::{Device, Hello, Message};

const RUN: &str = "simulated-llama-8b";

/// Plays the story in real time until `stop`, and then says goodbye.
pub async fn play(socket: &Path, stop: impl Future<Output = ()>) -> io::Result<()> {
    let mut ranks = Vec::new();
    for rank in 0..story::RANKS {
        let mut stream = UnixStream::connect(socket).await?;
        send(&mut stream, Message::Hello(Box::new(hello(rank)))).await?;
        ranks.push(stream);
    }
    let (mut job, mut due) = (Job::new(), Instant::now());
    let mut stop = std::pin::pin!(stop);
    loop {
        for (stream, report) in ranks.iter_mut().zip(&job.reports) {
            send(stream, Message::Step(report.clone())).await?;
        }
        due += Duration::from_secs_f64(job.advance());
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

fn hello(rank: usize) -> Hello {
    Hello {
        rank: rank as u32,
        world_size: story::RANKS as u32,
        log_every: story::LOG_EVERY,
        model: Some("llama-3.1-8b".into()),
        seq_len: Some(story::SEQ_LEN),
        device: Device { name: Some("NVIDIA H100 80GB HBM3".into()), ..Device::default() },
        simulated: true,
        ..Hello::new(RUN)
    }
}

async fn send(stream: &mut UnixStream, message: Message) -> io::Result<()> {
    let mut line = serde_json::to_vec(&message)?;
    line.push(b'\n');
    stream.write_all(&line).await
}

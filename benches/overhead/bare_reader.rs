//! The least that a daemon could do: read reports from the socket given as its argument, parse them and drop them.
//!
//! A line that is no report is answered with the number of reports that its connection has sent.

use std::hint::black_box;
use std::io;

use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

#[derive(Deserialize)]
#[expect(dead_code, reason = "parsing the fields is the work that is measured")]
struct Report {
    step: u64,
    t: f64,
    tokens: Option<f64>,
    slots: Option<f64>,
    length_squares: Option<f64>,
    data_wait: Option<f64>,
    forward: Option<f64>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let path = std::env::args_os().nth(1).ok_or_else(|| io::Error::other("usage: bare_reader SOCKET"))?;
    let listener = UnixListener::bind(path)?;
    loop {
        tokio::spawn(read(listener.accept().await?.0));
    }
}

async fn read(stream: UnixStream) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let (mut line, mut reports) = (String::new(), 0_u64);
    while stream.read_line(&mut line).await? > 0 {
        match black_box(serde_json::from_str::<Report>(&line)) {
            Ok(_) => reports += 1,
            Err(_) => stream.write_all(format!("{reports}\n").as_bytes()).await?,
        }
        line.clear();
    }
    Ok(())
}

//! `mfud accept`: a regression's level becomes the baseline.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use serde_json::Value;

use crate::config::Flags;
use crate::protocol::Request;
use crate::socket::default_socket_path;
use crate::text::Printable;

const TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_BYTES: u64 = 64 << 10;

/// Close a run's regression, and take its present level as the baseline
#[derive(clap::Args)]
pub struct Args {
    /// The run's name, as `mfud status` shows it
    run: String,

    /// The daemon's socket [default: MFUD_SOCKET, else that of MFUD_CONFIG's file, else that of `mfud serve`]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let path = match args.socket {
        Some(path) => path,
        None => Flags::default().load()?.options.socket.unwrap_or_else(default_socket_path),
    };
    let ask = || -> anyhow::Result<Value> {
        let mut stream = UnixStream::connect(&path)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        writeln!(stream, "{}", serde_json::to_string(&Request::Accept { run: args.run.clone() })?)?;
        let mut reply = String::new();
        BufReader::new(stream.take(REPLY_BYTES)).read_line(&mut reply)?;
        Ok(serde_json::from_str(&reply)?)
    };
    let reply = ask().with_context(|| format!("no daemon answers at {}; give its --socket", path.display()))?;
    if reply["reason"] == "malformed" {
        bail!("this daemon does not know the request: upgrade it, or check the run's name");
    } else if reply["type"] != "done" {
        bail!("{}", Printable(reply["message"].as_str().unwrap_or("the answer is not mfud's")));
    }
    println!("{}: the regression is closed, and its level is the baseline.", Printable(&args.run));
    Ok(ExitCode::SUCCESS)
}

//! `mfud accept`: a regression's level becomes the baseline.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};
use serde_json::Value;

use super::requests::{Conversation, usual_socket};
use crate::protocol::Request;
use crate::text::Printable;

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
    let path = args.socket.map_or_else(usual_socket, Ok)?;
    let request = Request::Accept { run: args.run.clone() };
    let reply = Conversation::open(&path, &request).and_then(|mut daemon| daemon.hear::<Value>());
    let reply = reply.with_context(|| format!("no daemon answers at {}; give its --socket", path.display()))?;
    if reply["reason"] == "malformed" {
        bail!("this daemon does not know the request: upgrade it, or check the run's name");
    } else if reply["type"] != "done" {
        bail!("{}", Printable(reply["message"].as_str().unwrap_or("the answer is not mfud's")));
    }
    println!("{}: the regression is closed, and its level is the baseline.", Printable(&args.run));
    Ok(ExitCode::SUCCESS)
}

//! Questions to a running daemon, over its HTTP address.

use std::io::{BufReader, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::anyhow;
use serde::de::DeserializeOwned;

use crate::text::Printable;

pub const RUNS_PATH: &str = "/api/v1/runs";
const TIMEOUT: Duration = Duration::from_secs(10);
/// Several times what a daemon at all its limits answers.
const ANSWER_BYTES: u64 = 256 << 20;

pub fn ask<T: DeserializeOwned>(mut address: SocketAddr, path: &str, run: Option<&str>) -> anyhow::Result<T> {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let agent = ureq::builder().try_proxy_from_env(false).redirects(0).timeout(TIMEOUT).build();
    let request = agent.get(&format!("http://{address}{path}")).query_pairs(run.map(|run| ("run", run)));
    let response = request.call().map_err(|error| match error {
        ureq::Error::Status(..) => anyhow!(stranger(address)),
        ureq::Error::Transport(error) => {
            let cause = std::error::Error::source(&error).map_or(error.kind().to_string(), ToString::to_string);
            anyhow!("no daemon answers at {address}: {}; start `mfud serve`, or give its --listen", Printable(&cause))
        }
    })?;
    let answer = BufReader::new(response.into_reader().take(ANSWER_BYTES));
    serde_json::from_reader(answer).map_err(|_| anyhow!(stranger(address)))
}

/// The complaint about an answer that is not a daemon's.
pub fn stranger(address: SocketAddr) -> String {
    format!("what answers at {address} is not mfud {}; give the daemon's --listen", env!("CARGO_PKG_VERSION"))
}

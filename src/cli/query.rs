//! Questions to a running daemon, over its HTTP address.

use std::io::{BufReader, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{anyhow, ensure};
use reqwest::Url;
use reqwest::blocking::Client;
use reqwest::redirect::Policy;
use serde::de::DeserializeOwned;

use crate::text::{Printable, root_cause};

pub const RUNS_PATH: &str = "/api/v1/runs";
const TIMEOUT: Duration = Duration::from_secs(10);
/// Several times what a daemon at all its limits answers.
const ANSWER_BYTES: u64 = 256 << 20;

pub fn ask<T: DeserializeOwned>(mut address: SocketAddr, path: &str, run: Option<&str>) -> anyhow::Result<T> {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let mut url = Url::parse(&format!("http://{address}{path}"))?;
    if let Some(run) = run {
        url.query_pairs_mut().append_pair("run", run);
    }
    // The daemon speaks plain HTTP, and is asked directly whatever proxy is set.
    let client = Client::builder().no_proxy().tls_certs_only([]).redirect(Policy::none()).timeout(TIMEOUT).build()?;
    let response = client.get(url).send().map_err(|error| {
        let cause = root_cause(error);
        anyhow!("no daemon answers at {address}: {}; start `mfud serve`, or give its --listen", Printable(&cause))
    })?;
    ensure!(response.status().is_success(), stranger(address));
    let answer = BufReader::new(response.take(ANSWER_BYTES));
    serde_json::from_reader(answer).map_err(|_| anyhow!(stranger(address)))
}

/// The complaint about an answer that is not a daemon's.
pub fn stranger(address: SocketAddr) -> String {
    format!("what answers at {address} is not mfud {}; give the daemon's --listen", env!("CARGO_PKG_VERSION"))
}

//! Configs from the Hugging Face Hub, through the cache that transformers uses. Nothing else is ever fetched.
//!
//! The `hf-hub` crate takes a file of any size, and fails on mirrors that name the commit only in answer to HEAD.

use std::io::Read;
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::blocking::{Client, Response};
use reqwest::header::{AUTHORIZATION, HeaderMap, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode};

use super::cache::{self, variable};
use super::{Found, MAX_BYTES};
use crate::text::{Printable, root_cause};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(8);
const REDIRECTS: usize = 5;
const PROXY_VARIABLES: [&str; 6] = ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

pub struct Id {
    name: String,
    revision: String,
}

/// One revision of one model on the Hub.
struct Remote {
    url: String,
    token: Option<String>,
    /// No retry begins after this.
    deadline: Instant,
}

struct Download {
    file: &'static str,
    commit: String,
    bytes: Vec<u8>,
}

impl Id {
    /// `name` or `owner/name`, optionally followed by `@revision`.
    pub fn parse(spec: &str) -> Option<Self> {
        let (name, revision) = spec.split_once('@').unwrap_or((spec, "main"));
        let is_word = |word: &str| {
            let allowed = word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
            allowed && (1..=96).contains(&word.len()) && !word.starts_with(['.', '-'])
        };
        let valid = name.split('/').count() <= 2 && name.split('/').chain(revision.split('/')).all(is_word);
        valid.then(|| Self { name: name.into(), revision: revision.into() })
    }

    /// The first of `files` that the model has.
    ///
    /// The cache is asked first: it holds what training has loaded.
    pub fn fetch_first(&self, files: &'static [&'static str]) -> Result<Found> {
        let cached = cache::Entry::of(&self.name, &self.revision);
        if let Some(path) = cached.as_ref().and_then(|cached| cached.first_of(files)) {
            return Ok(Found::on_disk(path));
        }
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| is_set(name));
        if let Some(name) = offline {
            bail!("it is not in the Hub's cache either, and {name} forbids a download");
        }

        let endpoint = variable("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        let url =
            format!("{}/{}/resolve/{}", endpoint.trim_end_matches('/'), self.name, self.revision.replace('/', "%2F"));
        let timeout = timeout();
        let remote = Remote { url, token: token()?, deadline: Instant::now() + timeout };
        let Download { file, commit, bytes } = within(timeout, move || remote.download_first(files))?;
        // A sidecar's root is read-only, and the cache only saves the next download.
        Ok(match cached.and_then(|cached| cached.store(&commit, file, &bytes).ok()) {
            Some(path) => Found::on_disk(path),
            None => Found { path: Path::new(&self.name).join(file), unsaved: Some(bytes) },
        })
    }
}

impl Remote {
    fn download_first(&self, files: &[&'static str]) -> Result<Download> {
        for &file in files {
            let Some(response) = self.ask(Method::GET, file, REDIRECTS)? else { continue };
            // A redirect to a file store hides the commit, and one for a renamed model has yet to name it.
            let by_head = |redirects| commit_of(&self.ask(Method::HEAD, file, redirects).ok()??);
            let commit = commit_of(&response).or_else(|| by_head(0)).or_else(|| by_head(REDIRECTS));
            let commit = commit.context("the answer names no commit, so it is not a Hub's; check HF_ENDPOINT")?;
            let mut bytes = Vec::new();
            response.take(MAX_BYTES + 1).read_to_end(&mut bytes).context("the download broke off")?;
            ensure!(bytes.len() as u64 <= MAX_BYTES, "its {file} on the Hub is over 4 MiB");
            return Ok(Download { file, commit, bytes });
        }
        bail!("the Hub has no such model, or it has no {}", files[0])
    }

    /// `None` if there is no such file. A Hub that is busy or failing is asked again for as long as there is time.
    fn ask(&self, method: Method, file: &str, redirects: usize) -> Result<Option<Response>> {
        let mut back_off = FIRST_WAIT;
        loop {
            let response = self.send(method.clone(), file, redirects)?;
            let status = response.status();
            if status != StatusCode::TOO_MANY_REQUESTS && !status.is_server_error() {
                return match status {
                    StatusCode::NOT_FOUND => Ok(None),
                    _ if status.is_client_error() => Err(refusal(&response)),
                    _ => Ok(Some(response)),
                };
            }
            // All the nodes of a job ask at once. The random part keeps them from coming back at once, too.
            let wait = asked_wait(response.headers()).unwrap_or_default().max(back_off);
            let wait = wait + back_off.mul_f64(fastrand::f64());
            if Instant::now() + wait >= self.deadline {
                let (status, seconds) = (status.as_u16(), wait.as_secs_f64().ceil());
                let problem = format!("the Hub answered {status}, and HF_HUB_DOWNLOAD_TIMEOUT leaves no time");
                return Err(with_proxy_hint(format!("{problem} to ask again in {seconds} s")));
            }
            std::thread::sleep(wait);
            back_off = (2 * back_off).min(LONGEST_WAIT);
        }
    }

    fn send(&self, method: Method, file: &str, redirects: usize) -> Result<Response> {
        let client = || {
            let policy = if redirects == 0 { Policy::none() } else { Policy::limited(redirects) };
            Client::builder().user_agent(concat!("mfud/", env!("CARGO_PKG_VERSION"))).redirect(policy).timeout(None)
        };
        // A machine without root certificates can still reach a mirror over plain HTTP.
        let client = client().build().or_else(|_| client().tls_certs_only([]).build())?;
        let mut request = client.request(method, format!("{}/{file}", self.url));
        if let Some(token) = &self.token {
            request = request.headers(HeaderMap::from_iter([(AUTHORIZATION, format!("Bearer {token}").parse()?)]));
        }
        // Without the URL, in which an endpoint may carry a password.
        request.send().map_err(|error| {
            with_proxy_hint(format!("cannot reach the Hub ({})", Printable(&root_cause(error.without_url()))))
        })
    }
}

/// The seconds in `Retry-After`, or in the Hub's own `RateLimit: "resolvers";r=0;t=55` once no request remains.
fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let until_reset = || Some(headers.get("RateLimit")?.to_str().ok()?.split_once(";r=0;t=")?.1);
    let seconds = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()).or_else(until_reset)?;
    Some(Duration::from_secs(seconds.parse::<u32>().ok()?.into()))
}

/// It becomes a folder's name.
fn commit_of(response: &Response) -> Option<String> {
    let is_hash = |hash: &&str| (1..=64).contains(&hash.len()) && hash.bytes().all(|byte| byte.is_ascii_alphanumeric());
    response.headers().get("X-Repo-Commit")?.to_str().ok().filter(is_hash).map(String::from)
}

fn timeout() -> Duration {
    let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
    seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.into()))
}

/// One deadline for all the requests and lookups of names. A download that is given up ends with the process.
fn within(timeout: Duration, download: impl FnOnce() -> Result<Download> + Send + 'static) -> Result<Download> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().name("hub".into()).spawn(move || sender.send(download()))?;
    let late = || format!("the Hub did not answer within {} s (HF_HUB_DOWNLOAD_TIMEOUT)", timeout.as_secs());
    receiver.recv_timeout(timeout).ok().with_context(late)?
}

/// The Hub gives the reason for a refusal in a header. A mirror may not, but a firewall says 403, not 401.
fn refusal(response: &Response) -> anyhow::Error {
    let is_hubs = ["X-Error-Code", "X-Error-Message"].iter().any(|name| response.headers().contains_key(*name));
    match response.status().as_u16() {
        status @ (401 | 403) if is_hubs || (status == 401 && proxy_variable().is_none()) => {
            anyhow!("the Hub answered {status}: the model is gated, private or absent; check its name, and HF_TOKEN")
        }
        status @ (401 | 403 | 407) => with_proxy_hint(format!(
            "a proxy, firewall or mirror refused the request with {status}: the answer is not the Hub's own"
        )),
        status => with_proxy_hint(format!("the Hub answered {status}")),
    }
}

fn with_proxy_hint(problem: String) -> anyhow::Error {
    match proxy_variable() {
        Some(name) => anyhow!("{problem}; if the proxy in {name} is at fault, add the Hub's host to NO_PROXY"),
        None => anyhow!(problem),
    }
}

fn proxy_variable() -> Option<&'static str> {
    PROXY_VARIABLES.into_iter().find(|name| variable(name).is_some())
}

fn token() -> Result<Option<String>> {
    if is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(cache::saved_token);
    let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
    ensure!(token.iter().flat_map(|token| token.chars()).all(|c| c.is_ascii_graphic()), "the Hub token is malformed");
    Ok(token)
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| matches!(value.to_ascii_lowercase().as_str(), "1" | "on" | "yes" | "true"))
}

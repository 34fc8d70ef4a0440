//! Configs from the Hugging Face Hub, through the cache that transformers uses. Nothing else is ever fetched.
//!
//! The `hf-hub` crate takes a file of any size, and fails on mirrors that name the commit only in answer to HEAD.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::blocking::{Client, Response};
use reqwest::header::{AUTHORIZATION, HeaderMap};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode};

use super::{MAX_BYTES, shown};
use crate::text::{Printable, root_cause};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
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
    pub fn fetch_first(&self, files: &'static [&'static str]) -> Result<PathBuf> {
        let home = home()?;
        let cache = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
        let folder =
            cache.map_or(home.join("hub"), PathBuf::from).join(format!("models--{}", self.name.replace('/', "--")));
        let (snapshots, reference) = (folder.join("snapshots"), folder.join("refs").join(&self.revision));
        let known = fs::read_to_string(&reference).ok();
        let snapshot = snapshots.join(known.as_deref().map_or(&*self.revision, str::trim));
        if let Some(path) = files.iter().map(|file| snapshot.join(file)).find(|path| path.is_file()) {
            return Ok(path);
        }
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| is_set(name));
        if let Some(name) = offline {
            bail!("it is not in the Hub's cache either, and {name} forbids a download");
        }

        let endpoint = variable("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        let url =
            format!("{}/{}/resolve/{}", endpoint.trim_end_matches('/'), self.name, self.revision.replace('/', "%2F"));
        let remote = Remote { url, token: token(home)? };
        let Download { file, commit, bytes } = within_timeout(move || remote.download_first(files))?;
        let path = snapshots.join(&commit).join(file);
        store(&path, &bytes)?;
        // A revision that the cache knows stays where it is: the weights of the new commit are not there.
        if known.is_none() && commit != self.revision {
            store(&reference, commit.as_bytes())?;
        }
        Ok(path)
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

    /// `None` if there is no such file.
    fn ask(&self, method: Method, file: &str, redirects: usize) -> Result<Option<Response>> {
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
        match request.send().and_then(Response::error_for_status) {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
            outcome => outcome.map(Some).map_err(explain),
        }
    }
}

/// It becomes a folder's name.
fn commit_of(response: &Response) -> Option<String> {
    let is_hash = |hash: &&str| (1..=64).contains(&hash.len()) && hash.bytes().all(|byte| byte.is_ascii_alphanumeric());
    response.headers().get("X-Repo-Commit")?.to_str().ok().filter(is_hash).map(String::from)
}

/// A plain file, as the Hub's own client stores where there are no links. A trainer never sees half of it.
fn store(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder)?;
        file.write_all(bytes)?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}; set HF_HOME to a folder that can be written", shown(path)))
}

/// One deadline for all the requests and lookups of names. A download that is given up ends with the process.
fn within_timeout(download: impl FnOnce() -> Result<Download> + Send + 'static) -> Result<Download> {
    let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
    let timeout = seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.into()));
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().name("hub".into()).spawn(move || sender.send(download()))?;
    let late = || format!("the Hub did not answer within {} s (HF_HUB_DOWNLOAD_TIMEOUT)", timeout.as_secs());
    receiver.recv_timeout(timeout).ok().with_context(late)?
}

/// Leaves out the URL, in which an endpoint may carry a password.
fn explain(error: reqwest::Error) -> anyhow::Error {
    let problem = match error.status().map(|status| status.as_u16()) {
        Some(status @ (401 | 403)) => {
            format!("the Hub answered {status}: the model is gated, private or absent; check its name, and HF_TOKEN")
        }
        Some(status) => format!("the Hub answered {status}"),
        None => format!("cannot reach the Hub ({})", Printable(&root_cause(error.without_url()))),
    };
    match PROXY_VARIABLES.into_iter().find(|name| variable(name).is_some()) {
        Some(name) => anyhow!("{problem}; if the proxy in {name} is at fault, add the Hub's host to NO_PROXY"),
        None => anyhow!(problem),
    }
}

fn home() -> Result<PathBuf> {
    let caches =
        || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let home = variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")));
    home.context("there is no home folder for the Hub's cache; set HF_HOME")
}

fn token(home: PathBuf) -> Result<Option<String>> {
    if is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let saved = || fs::read_to_string(variable("HF_TOKEN_PATH").map_or(home.join("token"), PathBuf::from)).ok();
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved);
    let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
    ensure!(token.iter().flat_map(|token| token.chars()).all(|c| c.is_ascii_graphic()), "the Hub token is malformed");
    Ok(token)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| matches!(value.to_ascii_lowercase().as_str(), "1" | "on" | "yes" | "true"))
}

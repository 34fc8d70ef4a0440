//! Configs from the Hugging Face Hub, through the cache that transformers uses. Nothing else is ever fetched.

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::api::sync::{ApiBuilder, ApiError};
use hf_hub::{Cache, Repo, RepoType};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const PROXY_VARIABLES: [&str; 6] = ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

pub struct Id {
    repo: Repo,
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
        valid.then(|| Self { repo: Repo::with_revision(name.into(), RepoType::Model, revision.into()) })
    }

    /// The first of `files` that the model has.
    ///
    /// The cache is asked first: it holds what training has loaded, and a download could move its `main` to a commit
    /// whose weights are not there.
    pub fn fetch_first(&self, files: &'static [&'static str]) -> Result<PathBuf> {
        let home = home()?;
        let folder = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
        let cache = Cache::new(folder.map_or_else(|| home.join("hub"), PathBuf::from));
        let pinned = cache.path().join(self.repo.folder_name()).join("snapshots").join(self.repo.revision());
        let cached = |file: &&str| cache.repo(self.repo.clone()).get(file).or(Some(pinned.join(file)));
        if let Some(path) = files.iter().filter_map(cached).find(|path| path.is_file()) {
            return Ok(path);
        }
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| is_set(name));
        if let Some(name) = offline {
            bail!("it is not in the Hub's cache either, and {name} forbids a download");
        }

        let mut builder = ApiBuilder::from_cache(cache).with_token(token(home)?).with_progress(false);
        if let Some(endpoint) = variable("HF_ENDPOINT") {
            builder = builder.with_endpoint(endpoint.trim_end_matches('/').into());
        }
        let repo = builder.build()?.repo(self.repo.clone());
        within_timeout(move || {
            let mut outcomes = files.iter().map(|file| repo.download(file));
            match outcomes.find(|outcome| outcome.as_ref().err().and_then(status) != Some(404)) {
                Some(outcome) => outcome.map_err(explain),
                None => bail!("the Hub has no such model, or it has no {}", files[0]),
            }
        })
    }
}

/// The library sets no timeout of its own. A download that is given up ends with the process.
fn within_timeout(download: impl FnOnce() -> Result<PathBuf> + Send + 'static) -> Result<PathBuf> {
    let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
    let timeout = seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.into()));
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().name("hub".into()).spawn(move || sender.send(download()))?;
    let late = || format!("the Hub did not answer within {} s (HF_HUB_DOWNLOAD_TIMEOUT)", timeout.as_secs());
    receiver.recv_timeout(timeout).ok().with_context(late)?
}

fn status(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::RequestError(error) => match **error {
            ureq::Error::Status(status, _) => Some(status),
            ureq::Error::Transport(_) => None,
        },
        _ => None,
    }
}

/// Leaves out the URL, in which an endpoint may carry a password.
fn explain(error: ApiError) -> anyhow::Error {
    match (status(&error), error) {
        (Some(status @ (401 | 403)), _) => {
            anyhow!("the Hub answered {status}: the model is gated, private or absent; check its name, and HF_TOKEN")
        }
        (Some(status), _) => anyhow!("the Hub answered {status}"),
        (None, ApiError::RequestError(error)) => {
            // The library takes even an empty proxy variable at its word, and does not read NO_PROXY.
            let proxy = PROXY_VARIABLES.into_iter().find(|name| std::env::var_os(name).is_some());
            let through = proxy.map(|name| format!(" through the proxy in {name}; unset it to connect directly"));
            anyhow!("cannot reach the Hub ({}){}", error.kind(), through.unwrap_or_default())
        }
        (None, error) => anyhow!("cannot fetch it from the Hub: {error}"),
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
    let saved = || std::fs::read_to_string(variable("HF_TOKEN_PATH").map_or(home.join("token"), PathBuf::from)).ok();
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

//! The server, the project and the key, found as the SDK finds them.

use std::fmt;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::Url;

use crate::export::destination::{origin, parse_url, variable};
use crate::text::Printable;

const DEFAULT_HOST: &str = "api.forge.coreweave.com";
/// The same service under its older name, which is where most netrc files have the key.
const OLDER_HOST: &str = "api.wandb.ai";
const MAX_NETRC_BYTES: u64 = 1 << 20;

pub struct Account {
    pub base: Url,
    pub project: String,
    pub entity: Option<String>,
    /// Where the key was found.
    pub key_source: String,
    key: String,
}

impl Account {
    pub fn find(project: &str, entity: Option<&str>) -> anyhow::Result<Account> {
        let base = variable("WANDB_BASE_URL").unwrap_or_else(|| format!("https://{DEFAULT_HOST}"));
        let base = parse_url(&base).context("WANDB_BASE_URL")?;
        let (key, key_source) = match variable("WANDB_API_KEY") {
            Some(key) => (key, "WANDB_API_KEY".into()),
            None => key_in_netrc(base.authority())?,
        };
        ensure!(key.chars().all(|c| c.is_ascii_graphic()), "the key in {key_source} has spaces or odd characters");
        let entity = entity.map(String::from).or_else(|| variable("WANDB_ENTITY"));
        Ok(Account { base, project: project.into(), entity, key_source, key })
    }

    /// What follows `Basic` in the header.
    pub fn credentials(&self) -> String {
        BASE64_STANDARD.encode(format!("api:{}", self.key))
    }

    /// A server's words, made fit for the log: it may have echoed the request.
    pub fn without_key(&self, text: &str) -> String {
        text.replace(&self.credentials(), "[key]").replace(&self.key, "[key]")
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (project, server) = (Printable(&self.project), origin(&self.base));
        write!(f, "project {project} at {server}, with the key in {}", self.key_source)
    }
}

/// The key, and the name of its file.
fn key_in_netrc(host: &str) -> anyhow::Result<(String, String)> {
    let path = netrc_path();
    let mut bytes = Vec::new();
    _ = std::fs::File::open(&path).and_then(|file| file.take(MAX_NETRC_BYTES).read_to_end(&mut bytes));
    let netrc = crate::text::decode(&bytes);
    let key = password(&netrc, host).or_else(|| password(&netrc, OLDER_HOST).filter(|_| host == DEFAULT_HOST));
    let path = path.display().to_string();
    let key = key.with_context(|| format!("no API key: set WANDB_API_KEY, or give {path} an entry for {host}"))?;
    Ok((key.into(), path))
}

fn netrc_path() -> PathBuf {
    let home = std::env::home_dir().unwrap_or_default();
    match variable("NETRC") {
        Some(path) => path.strip_prefix("~/").map_or_else(|| PathBuf::from(&path), |rest| home.join(rest)),
        None => Some(home.join("_netrc"))
            .filter(|windows| windows.exists() && !home.join(".netrc").exists())
            .unwrap_or_else(|| home.join(".netrc")),
    }
}

/// The last entry for a host wins, as in Python. A `default` entry is passed over: its password is not meant for W&B.
pub(super) fn password<'a>(netrc: &'a str, host: &str) -> Option<&'a str> {
    let words = netrc.lines().flat_map(|line| line.split_whitespace().take_while(|word| !word.starts_with('#')));
    let mut words = words.map(|word| word.trim_matches(['"', '\'']));
    let (mut is_ours, mut found) = (false, None);
    while let Some(word) = words.next() {
        match word {
            "machine" => is_ours = words.next() == Some(host),
            "default" | "macdef" => is_ours = false,
            "password" if is_ours => found = words.next(),
            "password" | "login" | "user" | "account" => _ = words.next(),
            _ => {}
        }
    }
    found.filter(|password| !password.is_empty())
}

//! The folder in which the Hub's own client keeps its downloads and its token.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use regex_lite::{Captures, Regex};

/// One revision of one model in the cache.
pub struct Entry {
    snapshots: PathBuf,
    revision: String,
    reference: PathBuf,
    /// The commit that the cache has on record for the revision.
    commit: Option<String>,
}

impl Entry {
    /// `None` for a user without a home folder.
    pub fn of(name: &str, revision: &str) -> Option<Self> {
        let cache = path_in("HF_HUB_CACHE").or_else(|| path_in("HUGGINGFACE_HUB_CACHE"));
        let folder = cache.or_else(|| Some(home()?.join("hub")))?.join(format!("models--{}", name.replace('/', "--")));
        let reference = folder.join("refs").join(revision);
        let commit = fs::read_to_string(&reference).ok().map(|commit| commit.trim().to_owned());
        Some(Self { snapshots: folder.join("snapshots"), revision: revision.into(), reference, commit })
    }

    pub fn first_of(&self, files: &[&str]) -> Option<PathBuf> {
        let snapshot = self.snapshots.join(self.commit.as_ref().unwrap_or(&self.revision));
        files.iter().map(|file| snapshot.join(file)).find(|path| path.is_file())
    }

    pub fn store(&self, commit: &str, file: &str, bytes: &[u8]) -> io::Result<PathBuf> {
        let path = self.snapshots.join(commit).join(file);
        write(&path, bytes)?;
        // A revision that the cache knows stays where it is: the weights of the new commit are not there.
        if self.commit.is_none() && commit != self.revision {
            write(&self.reference, commit.as_bytes())?;
        }
        Ok(path)
    }
}

pub fn saved_token() -> Option<String> {
    fs::read_to_string(path_in("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?).ok()
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A plain file, as the Hub's own client stores where there are no links. A trainer never sees half of it.
fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

fn home() -> Option<PathBuf> {
    let caches = || path_in("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_in("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// With `~` and `$NAME` expanded, as the Hub's client does: a manifest or an env file passes through no shell.
fn path_in(name: &str) -> Option<PathBuf> {
    let mention = Regex::new(r"\$(\w+|\{\w+\})").expect("the pattern is valid");
    let value_of = |found: &Captures| variable(found[1].trim_matches(['{', '}'])).unwrap_or_else(|| found[0].into());
    let path = PathBuf::from(mention.replace_all(&variable(name)?, value_of).into_owned());
    match path.strip_prefix("~") {
        Ok(rest) => Some(std::env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

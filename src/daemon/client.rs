//! The Python client that is embedded in the binary.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, ensure};

/// The package's files, by their path under a folder on `PYTHONPATH`.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/client_files.rs"));
const STARTUP: &str = include_str!("../../python/mfud/inject/sitecustomize.py");
/// How the start-up file of every version begins, which tells it from a user's own.
const STARTUP_MARK: &str = "# Written by mfud.";

/// Writes the package and the `sitecustomize.py` that starts it, for every user to read.
///
/// Ranks may be importing from `folder` meanwhile, so each file is replaced in one move, and the start-up file last.
pub fn install(folder: &Path) -> anyhow::Result<()> {
    let startup = folder.join("sitecustomize.py");
    let write = || {
        let foreign = startup.exists() && !holds(&startup, |text| text.starts_with(STARTUP_MARK));
        ensure!(!foreign, "it has a sitecustomize.py that is not mfud's; give a folder of its own, and both will run");
        for (name, text) in FILES {
            replace(&folder.join(name), text)?;
        }
        Ok(replace(&startup, STARTUP)?)
    };
    write().with_context(|| format!("cannot write the client into {}", folder.display()))
}

fn holds(path: &Path, wanted: impl Fn(&str) -> bool) -> bool {
    path.is_file() && fs::read_to_string(path).is_ok_and(|text| wanted(&text))
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    if holds(path, |found| found == text) {
        return Ok(());
    }
    let folder = path.parent().unwrap_or(path);
    make_folder(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    file.persist(path)?;
    Ok(())
}

/// Like `mkdir -p`, but whatever the umask, other users can read the folders that it makes.
fn make_folder(folder: &Path) -> io::Result<()> {
    if folder.as_os_str().is_empty() || folder.is_dir() {
        return Ok(());
    }
    folder.parent().map_or(Ok(()), make_folder)?;
    match fs::create_dir(folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && folder.is_dir() => Ok(()),
        made => made.and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755))),
    }
}

//! The socket file: where it is, and who owns it.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use nix::unistd::geteuid;
use tokio::net::{UnixListener, UnixStream};

use crate::protocol::limits;

/// Linux keeps a socket's path in 108 bytes, its final zero included.
const MAX_PATH_BYTES: usize = 107;
const SHARED_FOLDER: &str = "/run/mfud";

/// Where daemon and client meet when `MFUD_SOCKET` is not set.
pub fn default_socket_path() -> PathBuf {
    if Path::new(SHARED_FOLDER).is_dir() { SHARED_FOLDER.into() } else { private_folder() }.join("mfud.sock")
}

fn private_folder() -> PathBuf {
    format!("/tmp/mfud-{}", geteuid()).into()
}

pub struct Socket {
    listener: UnixListener,
    file: SocketFile,
    mode: u32,
}

/// Removes the file when dropped, unless another daemon's has taken its place.
struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
}

impl Socket {
    /// Replaces a leftover socket, but neither a live daemon's nor any other file.
    pub async fn bind(path: Option<&Path>, mode: u32) -> anyhow::Result<Socket> {
        let path = path.map_or_else(default_socket_path, Path::to_owned);
        let bind = async {
            let bytes = path.as_os_str().len();
            ensure!(
                bytes <= MAX_PATH_BYTES,
                "the path is too long for a socket: it has {bytes} bytes and may have {MAX_PATH_BYTES}; give a shorter --socket"
            );
            path.parent().map_or(Ok(()), prepare_folder)?;
            remove_leftover(&path).await?;
            let listener = UnixListener::bind(&path)?;
            let file = SocketFile { path: path.clone(), identity: identity(&path)? };
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
            Ok(Socket { listener, file, mode })
        };
        bind.await.with_context(|| format!("cannot listen on {}", path.display()))
    }

    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub async fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.listener.accept().await?.0)
    }

    /// Makes the file again if it was deleted, as cleaners of /tmp do.
    pub async fn restore(&mut self) {
        if identity(self.path()).is_err_and(|error| error.kind() == ErrorKind::NotFound)
            && let Ok(socket) = Socket::bind(Some(self.path()), self.mode).await
        {
            tracing::warn!("{} was deleted, and has been made again", self.path().display());
            *self = socket;
        }
    }

    /// Removes the file, and returns the connections that were still waiting to be accepted.
    pub fn close(self) -> impl Iterator<Item = UnixStream> {
        drop(self.file);
        // The runtime's listener knows only of connections that it has been told about; the plain one asks the kernel.
        let listener = self.listener.into_std().ok();
        let waiting = std::iter::from_fn(move || listener.as_ref()?.accept().ok()).take(limits::CONNECTIONS);
        waiting.filter_map(|(stream, _)| stream.set_nonblocking(true).and_then(|()| UnixStream::from_std(stream)).ok())
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if identity(&self.path).is_ok_and(|identity| identity == self.identity) {
            _ = fs::remove_file(&self.path);
        }
    }
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}

fn prepare_folder(folder: &Path) -> anyhow::Result<()> {
    if folder != private_folder() {
        return fs::create_dir_all(folder).context("cannot make its folder");
    }
    // Anyone can make a folder of this name in /tmp, and could then stand between ranks and daemon.
    DirBuilder::new().recursive(true).mode(0o700).create(folder).context("cannot make its folder")?;
    let found = fs::symlink_metadata(folder)?;
    let private = found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0;
    ensure!(private, "{} is not this user's alone; remove it, or give another --socket", folder.display());
    Ok(())
}

async fn remove_leftover(path: &Path) -> anyhow::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        found => ensure!(found?.file_type().is_socket(), "a file that is not a socket is in its place"),
    }
    match UnixStream::connect(path).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(fs::remove_file(path)?),
        // A full backlog means a daemon that is alive, if frozen.
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error).context("cannot tell whether it is in use"),
        _ => bail!("another daemon is already running there; stop it, or give another --socket"),
    }
}

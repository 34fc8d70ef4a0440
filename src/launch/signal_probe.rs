//! Tells a signal that was sent to the whole job from one that was sent to mfud alone.
//!
//! The kernel does not say which it was, and passing on the first kind would deliver it twice: a second SIGINT or
//! SIGTERM cuts short the checkpoint that the first began. So an idle process waits beside the command, in the same
//! process group and cgroup. What reaches it has reached the command too.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};

use super::supervisor::take_signal;

/// Slurm and systemd signal a job's processes one after another.
const SPREAD: Duration = Duration::from_millis(100);
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

/// The process ends when this is dropped.
pub struct SignalProbe(UnixStream);

impl SignalProbe {
    pub fn start() -> io::Result<SignalProbe> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(ANSWER_WITHIN))?;
        let mut command = Command::new("/proc/self/exe");
        // Not called mfud, so that a signal to all processes of that name is still passed on.
        command.arg0("witness").args(["run", "--signal-probe"]);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: setting the mask is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(SigSet::all().thread_set_mask()?)) }.spawn()?;
        Ok(SignalProbe(ours))
    }

    pub fn has_had(&mut self, signal: Signal) -> io::Result<bool> {
        let mut answer = [0];
        self.0.write_all(&[signal as u8])?;
        self.0.read_exact(&mut answer)?;
        Ok(answer != [0])
    }
}

/// What the probe's process runs: it answers each signal's number on standard input with whether that signal has come.
pub fn serve() -> io::Result<()> {
    let mut supervisor = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut question = [0];
    while supervisor.read(&mut question)? > 0 {
        let signal = Signal::try_from(i32::from(question[0]))?;
        supervisor.write_all(&[u8::from(take_signal(&signal.into(), SPREAD).is_some())])?;
    }
    Ok(())
}

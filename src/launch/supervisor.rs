//! Stands between a command and whoever started it, so that neither can tell.
//!
//! No signal handler is installed and no limit changed: signals are blocked and waited for, so the command inherits
//! what it would have had.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::unistd::{Pid, getpgid, getpgrp};

use super::say;
use super::signal_probe::SignalProbe;
use crate::daemon;
use crate::text::Printable;

/// What users and schedulers send to a job. The signals of job control act on mfud itself, as a shell expects.
pub const PASSED_ON: [Signal; 10] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGABRT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGTERM,
    Signal::SIGURG,
    Signal::SIGXCPU,
];

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust ignores SIGPIPE before `main`, so what the process was given can only be seen from a constructor.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        let ignored = set_ignored(libc::SIGPIPE, true);
        set_ignored(libc::SIGPIPE, ignored);
        SIGPIPE_WAS_IGNORED.store(ignored, Ordering::Relaxed);
    }
    note
};

pub struct Supervisor {
    awaited: SigSet,
    inherited_mask: SigSet,
    sigchld_was_ignored: bool,
}

/// A signal that has been taken from the queue.
pub struct Received {
    pub signal: Signal,
    /// `None` for the kernel, which sends those of a terminal.
    sender: Option<Pid>,
}

impl Supervisor {
    /// From here on, signals wait for this process to take them. It must have one thread.
    pub fn new() -> Supervisor {
        let awaited: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
        let inherited_mask = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK).unwrap_or_else(|_| SigSet::empty());
        // Where SIGCHLD is ignored, the kernel discards exit statuses.
        Supervisor { awaited, inherited_mask, sigchld_was_ignored: set_ignored(libc::SIGCHLD, false) }
    }

    /// Runs the command to its end, and passes on the signals that it has not had already.
    pub fn run(&self, command: &mut Command) -> io::Result<ExitStatus> {
        let (mask, sigchld_was_ignored) = (self.inherited_mask, self.sigchld_was_ignored);
        let restore = move || {
            set_ignored(libc::SIGCHLD, sigchld_was_ignored);
            restore_sigpipe()?;
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: `restore` makes only async-signal-safe calls.
        let child = Pid::from_raw(unsafe { command.pre_exec(restore) }.spawn()?.id().cast_signed());
        // After the command: a signal between the two is then passed on, at worst twice, and never lost.
        let mut probe = SignalProbe::start().ok();
        loop {
            match self.next_signal(Duration::from_secs(3600)) {
                Some(Received { signal: Signal::SIGCHLD, .. }) => {
                    if let Some(status) = reap(child) {
                        return Ok(status);
                    }
                }
                Some(received) if !has_had(child, &received, &mut probe) => _ = kill(child, received.signal),
                _ => {}
            }
        }
    }

    pub fn next_signal(&self, patience: Duration) -> Option<Received> {
        take_signal(&self.awaited, patience)
    }
}

/// Whether a signal has reached the command too, as Ctrl-C and a scheduler's kill do, or came from it.
fn has_had(child: Pid, received: &Received, probe: &mut Option<SignalProbe>) -> bool {
    let seen = probe.as_mut().and_then(|probe| probe.has_had(received.signal).ok());
    if seen.is_none() {
        *probe = None;
    }
    let typed = received.sender.is_none() && matches!(received.signal, Signal::SIGINT | Signal::SIGQUIT);
    received.sender == Some(child) || (seen.unwrap_or(typed) && getpgid(Some(child)) == Ok(getpgrp()))
}

/// Waits for one of these signals, which must be blocked.
pub fn take_signal(signals: &SigSet, patience: Duration) -> Option<Received> {
    let timeout = nix::sys::time::TimeSpec::from_duration(patience);
    let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
    // SAFETY: the pointers are valid for the call, and all zeros are a valid `siginfo_t`.
    let (number, code, pid) = unsafe {
        let number = libc::sigtimedwait(signals.as_ref(), info.as_mut_ptr(), timeout.as_ref());
        (number, info.assume_init_ref().si_code, info.assume_init_ref().si_pid())
    };
    let sender = (code != libc::SI_KERNEL).then(|| Pid::from_raw(pid));
    Some(Received { signal: Signal::try_from(number).ok()?, sender })
}

/// Collects every child that has ended, since a container's first process inherits orphans, and gives this one's status.
fn reap(wanted: Pid) -> Option<ExitStatus> {
    loop {
        let mut status = 0;
        // SAFETY: `status` is valid for the call. nix's wrapper would lose a death by a real-time signal.
        match unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) } {
            pid if pid == wanted.as_raw() => return Some(ExitStatus::from_raw(status)),
            pid if pid <= 0 => return None,
            _ => {}
        }
    }
}

/// Replaces this process with the command.
pub fn become_command(mut command: Command) -> ! {
    // SAFETY: `restore_sigpipe` makes only async-signal-safe calls.
    let error = unsafe { command.pre_exec(restore_sigpipe) }.exec();
    exit_as(cannot_run(&command, &error))
}

/// Says why, and gives the status that a shell would.
pub fn cannot_run(command: &Command, error: &io::Error) -> ExitStatus {
    say(format_args!("cannot run `{}`: {error}", Printable(&command.get_program().to_string_lossy())));
    ExitStatus::from_raw(if error.kind() == ErrorKind::NotFound { 127 << 8 } else { 126 << 8 })
}

/// Ends this process as the command ended: with its code, or by its signal.
pub fn exit_as(status: ExitStatus) -> ! {
    let Some(signal) = status.signal() else { daemon::exit(status.code().unwrap_or(1)) };
    // A core of this process could overwrite the command's.
    _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    _ = nix::sys::prctl::set_dumpable(false);
    set_ignored(signal, false);
    let mut others = SigSet::all();
    match Signal::try_from(signal) {
        Ok(known) => others.remove(known),
        Err(_) => others = PASSED_ON.into_iter().collect(),
    }
    _ = others.thread_set_mask();
    // SAFETY: `raise` takes no pointers.
    unsafe { libc::raise(signal) };
    // A container's first process cannot be killed from within.
    daemon::exit(128 + signal)
}

fn restore_sigpipe() -> io::Result<()> {
    set_ignored(libc::SIGPIPE, SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed));
    Ok(())
}

/// Has a signal ignored or take its default action, and returns whether it was ignored before.
fn set_ignored(signal: libc::c_int, ignored: bool) -> bool {
    // SAFETY: this installs no handler.
    unsafe { libc::signal(signal, if ignored { libc::SIG_IGN } else { libc::SIG_DFL }) == libc::SIG_IGN }
}

//! neuron-monitor as a child process.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::hardware::Problem;
use crate::text::{self, Printable};

/// Extra time for the first report, which may wait for a metadata service that does not answer.
pub const START_ALLOWANCE: Duration = Duration::from_secs(10);
/// A report grows with processes times cores: 32 of each take 445 kB, and 128 of each about 10 MB.
const MAX_REPORT_BYTES: usize = 32 << 20;
const MAX_COMPLAINT_BYTES: usize = 4096;

/// The running program, shared between its supervisor and whoever stops the daemon.
#[derive(Clone, Default)]
pub struct Child(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    running: Option<(process::Child, NamedTempFile)>,
    closed: bool,
}

impl Child {
    /// Kills the program, and lets no other start. Does not wait for it, since it may be stuck in the driver.
    pub fn end_for_good(&self) {
        self.0.lock().closed = true;
        self.kill();
    }

    /// Kills its whole process group, because the program may be a script around the real one.
    fn kill(&self) -> Option<process::Child> {
        let (process, _config) = self.0.lock().running.take()?;
        // The process is not yet reaped, so its id cannot have passed to another.
        let _ = killpg(Pid::from_raw(process.id().cast_signed()), Signal::SIGKILL);
        Some(process)
    }
}

/// One life of the program.
pub struct Monitor {
    child: Child,
    lines: Receiver<Vec<u8>>,
    /// Gives the last line of its standard error, once that is closed.
    complaint: Receiver<Vec<u8>>,
    timed_out: bool,
}

impl Monitor {
    pub fn start(program: &Path, period: Duration, child: &Child) -> Result<Self, Problem> {
        Self::spawn(program, period, child).map_err(|error| {
            if let Some(mut process) = child.kill() {
                let _ = process.wait();
            }
            Problem::MonitorNotStarted(format!("{}: {error}", Printable(&program.to_string_lossy())))
        })
    }

    fn spawn(program: &Path, period: Duration, child: &Child) -> io::Result<Self> {
        let config = write_config(period)?;
        let mut command = Command::new(program);
        command.arg("-c").arg(config.path()).process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // SAFETY: between fork and exec the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };

        let mut state = child.0.lock();
        if state.closed {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let (process, _) = state.running.insert((command.spawn()?, config));
        let (stdout, stderr) = process.stdout.take().zip(process.stderr.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        drop(state);

        let (line_sender, lines) = mpsc::sync_channel(0);
        let (complaint_sender, complaint) = mpsc::sync_channel(1);
        thread::Builder::new()
            .name("neuron-stdout".into())
            .spawn(move || bounded_lines(stdout, MAX_REPORT_BYTES).try_for_each(|line| line_sender.send(line)))?;
        thread::Builder::new()
            .name("neuron-stderr".into())
            .spawn(move || bounded_lines(stderr, MAX_COMPLAINT_BYTES).last().map(|line| complaint_sender.send(line)))?;
        Ok(Self { child: child.clone(), lines, complaint, timed_out: false })
    }

    /// `None` once the output has ended or the deadline has passed.
    pub fn next_line(&mut self, deadline: Instant) -> Option<Vec<u8>> {
        let left = deadline.checked_duration_since(Instant::now()).ok_or(RecvTimeoutError::Timeout);
        let line = left.and_then(|left| self.lines.recv_timeout(left));
        self.timed_out = line == Err(RecvTimeoutError::Timeout);
        line.ok()
    }

    /// Ends the program, and says what was wrong with it.
    pub fn end(self) -> Problem {
        // A program that is leaving closes its output first, and is given time to say why.
        let complaint = || self.complaint.recv_timeout(Duration::from_millis(200)).ok();
        let said_before = if self.timed_out { None } else { complaint() };
        let status = self.child.kill().and_then(|mut process| process.wait().ok());
        let mut story = match status.as_ref().and_then(ExitStatus::code) {
            Some(code) => format!("ended with status {code}"),
            None if self.timed_out => "sent no report in time and was stopped".into(),
            None => "was killed".into(),
        };
        if let Some(line) = said_before.or_else(complaint) {
            story += &format!(": {}", Printable(&text::shortened(String::from_utf8_lossy(&line).trim(), 300)));
        }
        Problem::Monitor(story)
    }
}

/// All groups share one period. The groups for the host's CPU and memory are left out: they fail in containers.
fn write_config(period: Duration) -> io::Result<NamedTempFile> {
    let metrics = ["neuroncore_counters", "memory_used", "execution_stats"].map(|group| json!({ "type": group }));
    let config = json!({
        "period": format!("{}s", period.as_secs()),
        "neuron_runtimes": [{ "tag_filter": ".*", "metrics": metrics }],
        "system_metrics": [{ "type": "neuron_hw_counters" }],
    });
    let mut name = tempfile::Builder::new();
    name.prefix("mfud-neuron-monitor-").suffix(".json");
    // /dev/shm can be written even where a container's root cannot.
    let mut file = name.tempfile().or_else(|_| name.tempfile_in("/dev/shm"))?;
    file.write_all(config.to_string().as_bytes())?;
    Ok(file)
}

/// The lines that are neither blank nor longer than `limit`.
fn bounded_lines(stream: impl Read, limit: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut stream = BufReader::with_capacity(64 << 10, stream);
    std::iter::from_fn(move || {
        loop {
            let mut line = Vec::new();
            match stream.by_ref().take(limit as u64 + 1).read_until(b'\n', &mut line).ok()? {
                0 => return None,
                length if length > limit && !line.ends_with(b"\n") => {
                    drop(line);
                    stream.skip_until(b'\n').ok()?;
                }
                _ if line.trim_ascii().is_empty() => {}
                _ => return Some(line),
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_is_dropped_whole_and_the_next_is_kept() {
        let lines: Vec<_> = bounded_lines(&b"1234\n123456789\n\nab"[..], 4).collect();
        assert_eq!(lines, [&b"1234\n"[..], b"ab"]);
    }
}

//! One `mfud profile`, from its request to its verdict. However it ends, the ranks' connections close and the pause ends.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};

use super::pace::{self, LOOK_EVERY, Stopwatch};
use super::{Meeting, Traces, read_line, write_line};
use crate::hub::Hub;
use crate::ledger::{Candidate, ConnectionId, Input, Profiled, RunView, Tracing};
use crate::protocol::{TracePlan, TraceProgress, TraceWish, Verdict, limits};
use crate::text::units::duration;
use crate::text::{Printable, grouped, ranks_named};

/// So many steps are traced, or as many as take these seconds untraced.
const USUAL_STEPS: u64 = 3;
const USUAL_SECONDS: f64 = 5.0;
/// The start lies this far ahead of the latest report, which can be a second old.
const LEAD_SECONDS: f64 = 1.5;
/// Ranks read their replies every two seconds, at the end of a step.
const ANSWER_SECONDS: f64 = 30.0;
/// To start and stop the profiler and write the trace; and how many times longer a traced step may take.
const TRACE_SECONDS: f64 = 180.0;
const SLOWDOWN: f64 = 10.0;
/// For the command to read the traces, which in a sidecar has a tenth of a core.
const VERDICT_WITHIN: Duration = Duration::from_secs(3600);
const PARTS_UNDER_WAY: usize = 4;
const CANNOT_TRACE: &str =
    "its client cannot trace: it is an older mfud or another program, or the run is read from a log";

struct Session<'a> {
    traces: &'a Traces,
    hub: &'a Hub,
    wish: TraceWish,
    id: u32,
    command: WriteHalf<'a>,
    progress: mpsc::Receiver<TraceProgress>,
    plans: watch::Sender<BTreeMap<u32, TracePlan>>,
    stopwatch: Stopwatch,
    /// Of an untraced step.
    step_seconds: f64,
    steps: u64,
    /// Where each rank that takes part has got to.
    stages: BTreeMap<u32, Stage>,
    first_step: Option<u64>,
    is_pausing: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Asked,
    Ready,
    Sending,
    Sent,
}

impl Traces {
    /// For a user who may ask.
    pub async fn conduct(&self, mut stream: UnixStream, hub: &Hub, wish: TraceWish) {
        let (reader, command) = stream.split();
        let ((sender, progress), (plans, planned)) = (mpsc::channel(PARTS_UNDER_WAY), watch::channel(BTreeMap::new()));
        let mut session = Session {
            traces: self,
            hub,
            wish,
            id: fastrand::u32(..),
            command,
            progress,
            plans,
            stopwatch: Stopwatch::default(),
            step_seconds: 0.0,
            steps: 0,
            stages: BTreeMap::new(),
            first_step: None,
            is_pausing: false,
        };
        let meeting = Meeting { id: session.id, awaited: BTreeMap::new(), progress: sender, plans: planned };
        if let Err(error) = session.run(meeting, BufReader::new(reader)).await {
            _ = session.tell(&TraceProgress::Error { message: format!("{error:#}") }).await;
        }
    }
}

impl Session<'_> {
    async fn run(&mut self, meeting: Meeting, mut reader: BufReader<ReadHalf<'_>>) -> anyhow::Result<()> {
        tokio::select! {
            gathered = self.gather(meeting) => gathered?,
            _ = reader.fill_buf() => return Ok(()),
        }
        let line = timeout(VERDICT_WITHIN, read_line(&mut reader)).await??;
        let mut profiled = Profiled {
            time: self.hub.now(),
            first_step: self.first_step.context("no rank was traced")?,
            steps: self.steps,
            ranks: self.stages.keys().copied().collect(),
            step_seconds: self.step_seconds,
            step_seconds_after: None,
            verdict: Verdict::parse(&line)?,
        };
        self.note(Tracing::Found(profiled.clone().into()));
        // This goes on without the command, since the page is to show a slowdown too.
        let step_seconds = pace::next_steps(self.hub, &self.wish.run, self.step_seconds).await;
        if step_seconds.is_some() {
            profiled.step_seconds_after = step_seconds;
            self.note(Tracing::Found(profiled.into()));
        }
        self.tell(&TraceProgress::Afterwards { step_seconds }).await
    }

    async fn gather(&mut self, meeting: Meeting) -> anyhow::Result<()> {
        let run = self.wish.run.clone();
        let view = self.view().filter(|view| view.ended.is_none());
        let view = view.with_context(|| format!("the daemon has no live run `{run}`"))?;
        if let Some(stall) = &view.stall {
            bail!("run `{run}` is stalled, so it has no steps to trace: {}", stall.summary);
        }
        self.stopwatch = Stopwatch::with_recent_steps(&view);
        let pace = self.stopwatch.step_seconds();
        self.step_seconds = pace.with_context(|| format!("run `{run}` is still warming up; ask again in a moment"))?;
        self.steps = self.wish.steps.unwrap_or(((USUAL_SECONDS / self.step_seconds) as u64).clamp(1, USUAL_STEPS));

        let unable = self.choose_ranks(meeting)?;
        let (ranks, world_size) = (self.stages.keys().copied().collect(), view.info.world_size);
        self.tell(&TraceProgress::Asked { ranks, world_size, steps: self.steps }).await?;
        for rank in unable {
            self.take(TraceProgress::Untraced { rank, why: CANNOT_TRACE.into() }).await?;
        }
        self.ask().await?;
        if !self.stages.is_empty() {
            let lead = self.plan()?;
            let patience = TRACE_SECONDS + self.step_seconds * (2.0 * lead as f64 + SLOWDOWN * (self.steps + 1) as f64);
            self.await_traces(patience).await?;
        }
        self.end_pause();
        self.step_seconds = self.stopwatch.step_seconds().unwrap_or(self.step_seconds);
        // A relay that hears nothing gives up by itself.
        while !self.those_before(Stage::Sent).is_empty() {
            let progress = self.progress.recv().await.context("the ranks have gone")?;
            self.take(progress).await?;
        }
        self.progress.close();
        self.tell(&TraceProgress::Gathered { step_seconds: self.step_seconds }).await
    }

    /// Opens the meeting to the ranks that are wanted, and returns those of them that cannot come.
    fn choose_ranks(&mut self, mut meeting: Meeting) -> anyhow::Result<Vec<u32>> {
        let (mut wanted, TraceWish { run, ranks, .. }) = (self.candidates(), &self.wish);
        let here: Vec<_> = wanted.iter().map(|it| it.rank).collect();
        if let Some(rank) = ranks.iter().find(|rank| !here.contains(rank)) {
            bail!("rank {rank} is not connected to this daemon, which has {} of run `{run}`", ranks_named(&here));
        }
        wanted.retain(|it| ranks.is_empty() || ranks.contains(&it.rank));
        let most = limits::TRACED_RANKS;
        ensure!(wanted.len() <= most, "at most {most} ranks can be traced at once; choose some with --rank");
        let user = |it: &Candidate| Some((it.rank, self.hub.outbox(it.connection)?.user?));
        meeting.awaited = wanted.iter().filter(|it| it.can_trace).filter_map(user).collect();
        self.stages = wanted.iter().map(|it| (it.rank, Stage::Asked)).collect();
        let unable = self.stages.keys().copied().filter(|rank| !meeting.awaited.contains_key(rank)).collect();

        let mut meetings = self.traces.0.lock();
        ensure!(!meetings.contains_key(run), "another `mfud profile` of run `{run}` is under way");
        meetings.insert(run.clone(), meeting);
        Ok(unable)
    }

    /// Until every rank has answered or is out. One that connects anew, as it does to amend its hello, is asked again.
    async fn ask(&mut self) -> anyhow::Result<()> {
        let (began, patience) = (Instant::now(), ANSWER_SECONDS + 3.0 * self.step_seconds);
        let mut asked = BTreeSet::<ConnectionId>::new();
        while let silent @ [_, ..] = &self.those_before(Stage::Ready)[..] {
            let candidates = self.candidates();
            for &rank in silent {
                let why = match candidates.iter().find(|it| it.rank == rank) {
                    None => "it has left the run".into(),
                    Some(it) if began.elapsed().as_secs_f64() < patience => {
                        let outbox = self.hub.outbox(it.connection).filter(|_| asked.insert(it.connection));
                        outbox.inspect(|outbox| outbox.send_trace_order(self.id, self.wish.force));
                        continue;
                    }
                    Some(Candidate { pause: Some(pause), .. }) => {
                        format!("it is in the pause `{pause}`; ask again later")
                    }
                    Some(_) => format!("it finished no step within {}", duration(patience)),
                };
                self.take(TraceProgress::Untraced { rank, why }).await?;
            }
            self.take_next().await?;
        }
        Ok(())
    }

    /// Settles where the trace starts, and begins the pause. Returns how many steps ahead that is.
    fn plan(&mut self) -> anyhow::Result<u64> {
        let ranks = self.candidates();
        let latest = ranks.iter().map(|it| it.step).max().unwrap_or(0);
        let lead = ((LEAD_SECONDS / self.step_seconds).ceil() as u64).min(limits::STEP) + 1;
        // One step warms the profiler up.
        let chosen = self.wish.at_step.map(|first| first.saturating_sub(2));
        if chosen.is_some_and(|after| after < latest + lead) {
            bail!("--at-step must be at least {}: the run is at step {}", grouped(latest + lead + 2), grouped(latest));
        }
        // A rank that is far behind does not step together with the others.
        let common_or_own = |step: u64| if step + 2 * lead >= latest { latest + lead } else { step + lead };
        let starts: Vec<_> = ranks.iter().map(|it| (it.rank, chosen.unwrap_or(common_or_own(it.step)))).collect();
        let plans = starts.iter().filter(|(rank, _)| self.stages.contains_key(rank));
        self.plans.send_replace(
            plans.map(|&(rank, after_step)| (rank, TracePlan { after_step, steps: self.steps })).collect(),
        );
        self.is_pausing = true;
        self.note(Tracing::Begun(starts));
        let tracing = ranks_named(&self.those_before(Stage::Sending));
        tracing::info!("{}: `mfud profile` traces {tracing}", Printable(&self.wish.run));
        Ok(chosen.map_or(3 * lead, |after| after - latest))
    }

    async fn await_traces(&mut self, patience: f64) -> anyhow::Result<()> {
        let began = Instant::now();
        while let late @ [_, ..] = &self.those_before(Stage::Sending)[..] {
            if began.elapsed().as_secs_f64() > patience {
                for &rank in late {
                    let why = format!("its steps did not finish within {}", duration(patience));
                    self.take(TraceProgress::Untraced { rank, why }).await?;
                }
            }
            self.take_next().await?;
        }
        Ok(())
    }

    async fn take_next(&mut self) -> anyhow::Result<()> {
        match timeout(LOOK_EVERY, self.progress.recv()).await {
            Ok(progress) => self.take(progress.context("the ranks have gone")?).await,
            Err(_) => {
                self.view().inspect(|view| self.stopwatch.look(view));
                Ok(())
            }
        }
    }

    /// Passes on the progress of a rank that still takes part.
    async fn take(&mut self, progress: TraceProgress) -> anyhow::Result<()> {
        let (rank, stage) = match progress {
            TraceProgress::Ready { rank } => (rank, Some(Stage::Ready)),
            TraceProgress::Traced { rank, .. } | TraceProgress::Part { rank, .. } => (rank, Some(Stage::Sending)),
            TraceProgress::Sent { rank } => (rank, Some(Stage::Sent)),
            TraceProgress::Untraced { rank, .. } => (rank, None),
            _ => return Ok(()),
        };
        if self.stages.remove(&rank).is_none() {
            return Ok(());
        }
        self.stages.extend(stage.map(|stage| (rank, stage)));
        if let TraceProgress::Traced { first_step, .. } = progress {
            self.first_step = Some(self.first_step.map_or(first_step, |earlier| earlier.min(first_step)));
        }
        self.tell(&progress).await
    }

    async fn tell(&mut self, progress: &TraceProgress) -> anyhow::Result<()> {
        Ok(write_line(&mut self.command, progress).await?)
    }

    fn those_before(&self, stage: Stage) -> Vec<u32> {
        self.stages.iter().filter(|(_, reached)| **reached < stage).map(|(rank, _)| *rank).collect()
    }

    fn view(&self) -> Option<RunView> {
        self.hub.with_ledger(|ledger, now| ledger.run(now, &self.wish.run))
    }

    fn candidates(&self) -> Vec<Candidate> {
        self.hub.with_ledger(|ledger, _| ledger.candidates(&self.wish.run))
    }

    fn note(&self, news: Tracing) {
        _ = self.hub.submit(&Input::Tracing { run: self.wish.run.as_str().into(), news });
    }

    fn end_pause(&mut self) {
        if std::mem::take(&mut self.is_pausing) {
            self.note(Tracing::Ended);
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.end_pause();
        self.traces.0.lock().retain(|_, meeting| meeting.id != self.id);
    }
}

//! `mfud profile` without files: a live run traces a few steps.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::gather::{self, Gathered};
use crate::cli::devices::peak_table;
use crate::cli::requests::{Conversation, find_run};
use crate::finding::Finding;
use crate::launch::say;
use crate::protocol::{Request, TraceProgress, TraceWish, Verdict, limits};
use crate::report::profile::{shown_rank, verdict};
use crate::report::profiled::{slowdown, subject};
use crate::text::units::duration;
use crate::text::{Printable, ranks_named, shortened};
use crate::trace::kernels::Profile;

/// So much goes onto the page. Together it fits a request's line.
const FINDINGS_KEPT: usize = 5;
const TEXT_BYTES: usize = 600;

#[derive(clap::Args)]
#[command(next_help_heading = "A live run")]
#[group(conflicts_with = "paths")]
pub struct Live {
    /// The run to trace [default: the only one]
    #[arg(long)]
    run: Option<String>,

    /// Trace only these ranks of this node, as in 0,3 [default: all]
    #[arg(long = "rank", value_name = "RANKS", value_delimiter = ',')]
    ranks: Vec<u32>,

    /// The first step to trace, so that several nodes trace the same ones [default: as soon as can be]
    #[arg(long, value_name = "STEP")]
    at_step: Option<u64>,

    /// Trace despite CUDA graphs or an injected profiler, which can crash or hang the run, and through its pauses
    #[arg(long)]
    force: bool,

    /// Where to make the folder that keeps the traces [default: the working directory]
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,

    /// The daemon's socket [default: that of `mfud serve`, by MFUD_SOCKET or MFUD_CONFIG, or of a `mfud run`]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

pub fn run(args: &super::Args) -> anyhow::Result<()> {
    let live = &args.live;
    ensure!(
        args.steps.is_none_or(|steps| u64::from(steps) <= limits::TRACED_STEPS),
        "--steps: a live run traces at most {}",
        limits::TRACED_STEPS
    );
    // What can be wrong is found before the run has paid for a trace.
    let peaks = peak_table(args.config.as_deref())?;
    args.device.as_deref().map(|name| peaks.require(name)).transpose()?;
    if let Some(baseline) = args.baseline.as_ref().filter(|path| *path != Path::new("-")) {
        baseline.metadata().with_context(|| format!("--baseline: cannot read {}", baseline.display()))?;
    }
    let (socket, run) = find_run(live.socket.clone(), live.run.as_deref())?;
    let folder = gather::folder_for(&run, live.output.as_deref().unwrap_or(Path::new(".")))?;
    gather::check_folder(&folder)?;

    let (steps, ranks) = (args.steps.map(u64::from), live.ranks.clone());
    let wish = TraceWish { run: run.clone(), steps, at_step: live.at_step, ranks, force: live.force };
    let mut daemon = Conversation::open(&socket, &Request::Profile(wish))
        .with_context(|| format!("no daemon answers at {}", socket.display()))?;
    let mut gathered = gather::gather(&mut daemon, &run, &folder)?;
    let files = gathered.keep(&folder)?;
    describe(&gathered, &folder);

    let profile = args.read(&files, args.step_seconds.or(Some(gathered.step_seconds)))?;
    let is_delivered = daemon.say(&verdict_of(&profile, &folder)).is_ok();
    args.show(&profile)?;
    match daemon.hear() {
        Ok(TraceProgress::Afterwards { step_seconds }) => say(afterwards(gathered.step_seconds, step_seconds)),
        Ok(TraceProgress::Error { message }) => say(format_args!("the daemon says: {}", Printable(&message))),
        _ if is_delivered => say("the daemon went away, so the run's speed afterwards is unknown"),
        _ => say("the daemon went away, so this result is in no journal, and the run's speed afterwards is unknown"),
    }
    Ok(())
}

/// Says what was traced, where it is, and what it has left behind.
fn describe(gathered: &Gathered, folder: &Path) {
    let (mut by_first_step, mut attached) = (BTreeMap::<_, Vec<u32>>::new(), BTreeMap::<_, Vec<u32>>::new());
    for (&rank, trace) in &gathered.traces {
        by_first_step.entry(trace.first_step).or_default().push(rank);
        trace.attached.iter().for_each(|why| attached.entry(why).or_default().push(rank));
    }
    let traced: Vec<_> = by_first_step.iter().map(|(&first, ranks)| subject(first, gathered.steps, ranks)).collect();
    say(format_args!("traced {}. The files in {} open in Perfetto.", traced.join("; "), folder.display()));
    if gathered.traces.len() < gathered.world_size as usize {
        let (here, all) = (gathered.traces.len(), gathered.world_size);
        say(format_args!(
            "these are {here} of the job's {all} ranks, so a wait for the others counts as communication."
        ));
    }
    for (why, ranks) in attached {
        let (ranks, why) = (ranks_named(&ranks), Printable(why));
        say(format_args!("CUPTI stays attached to {ranks}, since {why}. Launches are slower until a restart."));
    }
}

fn afterwards(before: f64, after: Option<f64>) -> String {
    match (slowdown(before, after), after) {
        (Some(warning), _) => format!("warning: {warning} `mfud status` shows whether that lasts."),
        (None, Some(after)) => format!("a step takes {} now, and took {} before.", duration(after), duration(before)),
        (None, None) => "too few steps have followed to tell whether the run is slower afterwards.".into(),
    }
}

fn verdict_of(profile: &Profile, folder: &Path) -> Verdict {
    let short = |text: &str| shortened(&Printable(text).to_string(), TEXT_BYTES);
    let findings = profile.findings.iter().take(FINDINGS_KEPT).map(|found| &found.finding);
    Verdict {
        summary: shown_rank(profile).or(profile.ranks.first()).map(|rank| short(&verdict(rank))).unwrap_or_default(),
        findings: findings
            .map(|it| Finding { summary: short(&it.summary), advice: short(&it.advice), ..it.clone() })
            .collect(),
        folder: short(&folder.to_string_lossy()),
    }
}

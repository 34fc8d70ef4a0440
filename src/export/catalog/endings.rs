//! Stalls, failures, and the work that they cost.

use super::{Metric, Read, label};

pub const METRICS: &[Metric] = &[
    Metric {
        name: "mfud_stall_seconds",
        help: "During a stall, how long it has lasted.",
        read: Read::Run(|run| run.stall.as_ref().map(|stall| stall.seconds)),
    },
    Metric {
        name: "mfud_stall_culprit",
        help: "The rank that this node blames for a stall. The value, 1 to 7, is how strong the evidence is.",
        read: Read::Series(&["run", "rank", "part", "evidence"], |status, series| {
            for (run, stall) in status.runs.iter().filter_map(|run| Some((&run.run, run.stall.as_ref()?))) {
                if let Some(evidence) = stall.evidence {
                    let part = stall.part.as_deref().unwrap_or_default();
                    series.add(&[run, &label(stall.rank), part, evidence.into()], f64::from(evidence as u8));
                }
            }
        }),
    },
    Metric {
        name: "mfud_rank_waits_for_peers",
        help: "During a stall, 1 if the rank's stack shows it in a collective or a backward pass, else 0.",
        read: Read::Rank(|rank| rank.waits_for_peers.map(f64::from)),
    },
    Metric {
        name: "mfud_rank_step",
        help: "The step of the rank's latest report. Ranks can differ by up to a window without being behind.",
        read: Read::Rank(|rank| rank.step.map(|step| step as f64)),
    },
    Metric {
        name: "mfud_first_failure_time_seconds",
        help: "When the first of this node's ranks failed, in seconds since 1970, until the job starts again.",
        read: Read::Series(&["run", "rank", "exception"], |status, series| {
            for (run, failure) in status.runs.iter().filter_map(|run| Some((&run.run, run.failure.as_ref()?))) {
                series
                    .add(&[run, &label(failure.rank), failure.exception.as_deref().unwrap_or_default()], failure.time);
            }
        }),
    },
    Metric {
        name: "mfud_run_effective_goodput_ratio",
        help: "Training time of the steps that were kept, over all the time of the whole run so far.",
        read: Read::Run(|run| run.effective_goodput),
    },
    Metric {
        name: "mfud_discarded_seconds_total",
        help: "Training time of steps that a restart from an earlier step undid.",
        read: Read::Rank(|rank| Some(rank.discarded_seconds)),
    },
];

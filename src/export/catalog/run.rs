//! What a run is, how it stands, and where its peak goes.

use super::{Metric, Read, Series, label};
use crate::ledger::{Figures, StepParts};

pub const METRICS: &[Metric] = &[
    Metric {
        name: "mfud_run_info",
        help: "Where the inputs of a run's figures came from. Always 1.",
        read: Read::Series(
            &["run", "model_type", "precision", "device_name", "flops_source", "peak_source"],
            |status, series| {
                for run in &status.runs {
                    let (info, device) = (&run.info, run.info.device_name.as_deref().unwrap_or_default());
                    series.add(
                        &[&run.run, &info.model_type, &info.precision, device, info.flops_source, info.peak_source],
                        1.0,
                    );
                }
            },
        ),
    },
    Metric {
        name: "mfud_run_simulated",
        help: "1 for a run that says that no real job stands behind it.",
        read: Read::Run(|run| run.info.simulated.then_some(1.0)),
    },
    Metric {
        name: "mfud_world_size",
        help: "Ranks of the whole job, on all nodes.",
        read: Read::Run(|run| Some(run.info.world_size.into())),
    },
    Metric {
        name: "mfud_step",
        help: "The step that closed the last window.",
        read: Read::Run(|run| run.step.map(|step| step as f64)),
    },
    Metric {
        name: "mfud_mfu_baseline_ratio",
        help: "The MFU that the run normally reaches, or is expected to.",
        read: Read::Run(|run| run.mfu_baseline),
    },
    Metric {
        name: "mfud_mfu_unavailable",
        help: "1 while MFU cannot be given, with the reason.",
        read: Read::Series(&["run", "reason"], |status, series| {
            for run in &status.runs {
                run.mfu_unavailable.iter().for_each(|why| series.add(&[&run.run, why.reason.into()], 1.0));
            }
        }),
    },
    Metric {
        name: "mfud_flops_check",
        help: "1 for how the config's count compares with a recording: agrees, differs or unchecked.",
        read: Read::Series(&["run", "result"], |status, series| {
            for run in &status.runs {
                run.info.flops_check.inspect(|&result| series.add(&[&run.run, result.into()], 1.0));
            }
        }),
    },
    Metric {
        name: "mfud_uncounted",
        help: "1 for each part of the work that MFU leaves out.",
        read: Read::Series(&["run", "what"], |status, series| {
            for run in &status.runs {
                run.info.uncounted.iter().for_each(|what| series.add(&[&run.run, what], 1.0));
            }
        }),
    },
    Metric {
        name: "mfud_assumption",
        help: "1 while a default stands in for a measurement.",
        read: Read::Series(&["run", "what"], |status, series| {
            for run in &status.runs {
                run.assumptions.iter().for_each(|what| series.add(&[&run.run, what.into()], 1.0));
            }
        }),
    },
    Metric {
        name: "mfud_regression",
        help: "1 during a regression of MFU. The rank is empty where none is to blame.",
        read: Read::Series(&["run", "cause", "rank"], |status, series| {
            for run in &status.runs {
                if let Some(regression) = run.regression() {
                    series.add(&[&run.run, regression.cause.into(), &label(regression.rank)], 1.0);
                }
            }
        }),
    },
    Metric {
        name: "mfud_regressions_total",
        help: "Regressions that have begun.",
        read: Read::Series(&["run", "cause"], |status, series| {
            for run in &status.runs {
                for (&cause, &count) in &run.regressions_total {
                    series.add(&[&run.run, cause.into()], count as f64);
                }
            }
        }),
    },
    Metric {
        name: "mfud_step_part_ratio",
        help: "Each known part's share of recent training time: data, forward, backward, optimizer, generation, between_steps.",
        read: Read::Series(&["run", "part"], |status, series| {
            for run in &status.runs {
                let parts = run.step_parts.iter().flat_map(StepParts::iter);
                parts.for_each(|(part, share)| series.add(&[&run.run, part.into()], share));
            }
        }),
    },
    Metric {
        name: "mfud_finding_ratio",
        help: "The share of recent training time that each of the run's findings costs. Absent while there is none.",
        read: Read::Series(&["run", "kind"], |status, series| {
            for run in &status.runs {
                run.findings.iter().for_each(|finding| series.add(&[&run.run, finding.kind.into()], finding.share));
            }
        }),
    },
    Metric {
        name: "mfud_client_overhead_ratio",
        help: "The share of recent training time that mfud's client itself took, by its own clock.",
        read: Read::Run(|run| run.client_overhead),
    },
    Metric {
        name: "mfud_breakdown_ratio",
        help: "Where the devices' peak went in the last window, over wall-clock time. The shares add up to 1.",
        read: Read::Series(&["run", "share", "pause"], |status, series| {
            for run in &status.runs {
                run.window.iter().for_each(|window| add_breakdown(series, &run.run, &window.figures));
            }
        }),
    },
    Metric {
        name: "mfud_run_breakdown_ratio",
        help: "Where the devices' peak went in the whole run so far, warm-up and restarts included.",
        read: Read::Series(&["run", "share", "pause"], |status, series| {
            status.runs.iter().for_each(|run| add_breakdown(series, &run.run, &run.total.figures));
        }),
    },
    Metric {
        name: "mfud_run_goodput_ratio",
        help: "Training time over all the reported time of the whole run so far.",
        read: Read::Run(|run| run.total.figures.goodput),
    },
    Metric {
        name: "mfud_goodput_unavailable",
        help: "1 for a run whose log hides its pauses, so that it has no goodput and no breakdown, with the reason.",
        read: Read::Series(&["run", "reason"], |status, series| {
            for run in &status.runs {
                run.total.figures.goodput_unavailable.iter().for_each(|why| series.add(&[&run.run, why.reason()], 1.0));
            }
        }),
    },
];

fn add_breakdown(series: &mut Series, run: &str, figures: &Figures) {
    for (share, pause, value) in figures.breakdown.iter().flat_map(|breakdown| breakdown.shares()) {
        series.add(&[run, share.into(), pause], value);
    }
}

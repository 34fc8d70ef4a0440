//! Each rank's state, and its counters, from which rules make the figures of a whole job.

use super::{Metric, Read, label, ranks};
use crate::hub::Status;
use crate::ledger::{RankState, RankView};
use crate::protocol::Measure;

const STATES: [RankState; 5] =
    [RankState::Training, RankState::Paused, RankState::Stalled, RankState::Lost, RankState::Finished];

pub const METRICS: &[Metric] = &[
    Metric {
        name: "mfud_rank_mfu_ratio",
        help: "The rank's MFU in the last window.",
        read: Read::Rank(|rank| rank.mfu),
    },
    Metric {
        name: "mfud_model_flops_total",
        help: "Model FLOPs done since warm-up.",
        read: Read::Rank(|rank| takes_part(rank).then_some(rank.model_flops)),
    },
    Metric {
        name: "mfud_peak_flops_total",
        help: "FLOPs that the rank's devices could have done in the same training time.",
        read: Read::Rank(|rank| takes_part(rank).then_some(rank.peak_flops)),
    },
    Metric {
        name: "mfud_rank_peak_flops_per_second",
        help: "The peak of all the rank's devices, while it takes part in MFU.",
        read: Read::Rank(|rank| rank.peak_flops_per_second.filter(|_| rank.state != RankState::Retired)),
    },
    Metric {
        name: "mfud_rank_devices",
        help: "Devices that belong to the rank.",
        read: Read::Rank(|rank| (rank.state != RankState::Retired).then_some(rank.device_count.into())),
    },
    Metric {
        name: "mfud_tokens_total",
        help: "The rank's share of the real tokens, warm-up included.",
        read: Read::Rank(|rank| Some(rank.tokens)),
    },
    Metric {
        name: "mfud_samples_total",
        help: "The rank's share of the rows of batches, warm-up included.",
        read: Read::Rank(|rank| rank.samples),
    },
    Metric {
        name: "mfud_time_seconds_total",
        help: "Seconds in each phase: train, warmup, restart and each pause. They add up to all time.",
        read: Read::Series(&["run", "rank", "phase"], |status, series| {
            for (run, number, rank) in ranks(status) {
                rank.seconds.iter().for_each(|(phase, seconds)| series.add(&[run, &number, phase], seconds));
            }
        }),
    },
    Metric {
        name: "mfud_data_wait_seconds_total",
        help: "Seconds that the host waited for batches.",
        read: Read::Rank(|rank| rank.measured[Measure::DataWait]),
    },
    Metric {
        name: "mfud_forward_seconds_total",
        help: "Seconds in the rank's forward passes, by the device's clock.",
        read: Read::Rank(|rank| rank.measured[Measure::Forward]),
    },
    Metric {
        name: "mfud_client_dropped_messages_total",
        help: "Messages other than reports that the rank's client gave up sending. Absent while there are none.",
        read: Read::Rank(|rank| rank.measured[Measure::DroppedMessages]),
    },
    Metric {
        name: "mfud_steps_total",
        help: "Optimizer steps completed.",
        read: Read::Rank(|rank| Some(rank.steps as f64)),
    },
    Metric {
        name: "mfud_redone_steps_total",
        help: "Completed steps that an earlier attempt had done before.",
        read: Read::Rank(|rank| Some(rank.redone_steps as f64)),
    },
    Metric {
        name: "mfud_rank_state",
        help: "1 for the rank's state, 0 for the others: training, paused, stalled, lost, finished.",
        read: Read::Series(&["run", "rank", "state"], |status, series| {
            for (run, number, rank) in current_ranks(status) {
                for state in STATES {
                    series.add(&[run, &number, state.into()], f64::from(state == rank.state));
                }
            }
        }),
    },
    Metric {
        name: "mfud_rank_info",
        help: "Joins a rank to the series of its device. Always 1.",
        read: Read::Series(&["run", "rank", "device", "uuid", "stage"], |status, series| {
            for (run, number, rank) in current_ranks(status) {
                let uuid = rank.uuid.as_deref().unwrap_or_default();
                series.add(&[run, &number, &label(rank.device), uuid, &rank.stage.to_string()], 1.0);
            }
        }),
    },
    Metric {
        name: "mfud_rank_shares_device",
        help: "1 while another rank uses the same device, so that neither has the whole peak.",
        read: Read::Rank(|rank| rank.shares_device.then_some(1.0)),
    },
];

/// A rank that cannot be priced has done an unknown number of FLOPs, not none.
fn takes_part(rank: &RankView) -> bool {
    rank.peak_flops > 0.0 || rank.mfu_unavailable.is_empty()
}

fn current_ranks(status: &Status) -> impl Iterator<Item = (&str, String, &RankView)> {
    ranks(status).filter(|(_, _, rank)| rank.state != RankState::Retired)
}

"""Run: how one job does, and where the rest of its peak goes."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards.panels import (
    RATIO,
    Column,
    Panels,
    figure,
    graph,
    listing,
    marks,
    page,
    rank_map,
    row_link,
    stack,
    variable,
)

RUN = 'namespace=~"$namespace",run="$run"'
HERE = f"{{{RUN}}}"
MFU = f"run:mfud_mfu:ratio_rate5m{HERE}"
GOODPUT = f"run:mfud_goodput:ratio_rate5m{HERE}"
TOKENS = f"run:mfud_tokens:rate5m{HERE}"
WALL_CLOCK = "It needs 5 minutes of history, and falls in pauses and hangs."


def figures() -> Panels:
    return [
        figure("MFU", "Over all nodes and 5 minutes of training time. Unknown while ranks are missing.", RATIO, MFU),
        figure("Goodput", f"The share of the wall clock that is spent training. {WALL_CLOCK}", RATIO, GOODPUT),
        figure("Tokens per second", f"Real tokens of the whole job. {WALL_CLOCK}", "short", TOKENS),
        figure("Step", "The step that closed the last window.", "locale", f"max(mfud_step{HERE})"),
        figure("Devices", "GPUs or logical NeuronCores.", "none", f"run:mfud_devices:sum{HERE}"),
        figure("Coverage", "Ranks that report, over the world size.", RATIO, f"run:mfud_coverage:ratio{HERE}"),
    ]


def efficiency() -> Panels:
    return [
        graph(
            "MFU and baseline",
            "The job's MFU over 5 minutes, the mean of its nodes' last windows, what it normally reaches, "
            "and MFU with pauses and hangs counted. Red marks are regressions.",
            RATIO,
            {
                "MFU": MFU,
                "Last window": f"avg by (namespace, run) (mfud_mfu_ratio{HERE})",
                "Baseline": f"run:mfud_mfu_baseline:avg{HERE}",
                "Wall clock": f"run:mfud_wall_clock_mfu:ratio_rate5m{HERE}",
            },
        ),
        stack(
            "Where the peak goes",
            "Shares of the devices' peak in the last window. The remainder is what mfud cannot see into: "
            "communication, kernels that memory limits, and gaps between kernels.",
            RATIO,
            {"{{share}} {{pause}}": f"run:mfud_breakdown:ratio{HERE} > 0"},
        ).max(1),
        graph(
            "Other measures",
            "HFU counts padding and recomputation, OFU comes from the devices' counters, and full attention counts "
            "each document's whole square. MFU above OFU means that the FLOP count is wrong.",
            RATIO,
            {
                "HFU": f"avg(mfud_hfu_ratio{HERE})",
                "OFU": f"avg(mfud_ofu_ratio{HERE})",
                "Full attention": f"avg(mfud_mfu_full_attention_ratio{HERE})",
            },
            width=8,
        ),
        graph(
            "Step time",
            "Training seconds per optimizer step in the last window, on the slowest node.",
            "s",
            {"Step": f"max(mfud_step_duration_seconds{HERE})"},
            width=8,
        ),
        stack(
            "Time by phase",
            "Shares of the last 5 minutes. A pause is booked when it ends, so it shows as a gap and then a peak.",
            RATIO,
            {"{{phase}}": f"run_phase:mfud_time:ratio_rate5m{HERE} > 0"},
            width=8,
        ),
    ]


def ranks() -> Panels:
    def by_node(series: str) -> str:
        return f"max by (namespace, instance) ({series})"

    lag = f"run_rank:mfud_lag:ratio_rate5m{HERE}"
    nodes = [
        Column("Largest lag", RATIO, by_node(lag)),
        Column("MFU", RATIO, by_node(f"mfud_mfu_ratio{HERE}")),
        Column("Connected ranks", "none", by_node(f"instance_run:mfud_connected_ranks:count{HERE}")),
    ]
    return [
        rank_map(
            "MFU by rank",
            "Each rank's last window. Ranks wait for each other, so a slow one dims them all: look at the lag.",
            f"max by (rank) (mfud_rank_mfu_ratio{HERE})",
            "Greens",
        ),
        rank_map(
            "Lag by rank",
            "How much longer than the median of its stage a rank takes in forward passes or waits for data, "
            "as a share of the step.",
            f"clamp_min(max by (rank) ({lag}), 0)",
            "Oranges",
        ),
        stack("Ranks by state", "Each rank counts once.", "none", {"{{state}}": f"run:mfud_ranks:count{HERE}"}),
        listing("Nodes", "A node's name leads to its devices.", nodes, {"instance": row_link("devices", "instance")})
        .span(12)
        .height(8),
        listing(
            "Inputs",
            "What the figures rest on: sources, defaults that stand in for a measurement, and why MFU is missing.",
            [
                Column(
                    "Nodes",
                    "none",
                    "count by (model_type, precision, device_name, flops_source, peak_source, what, reason) "
                    f'({{__name__=~"mfud_run_info|mfud_assumption|mfud_mfu_unavailable",{RUN}}})',
                )
            ],
            {},
        ).height(6),
    ]


def build() -> Dashboard:
    regressions = marks(
        "Regressions", f"run:mfud_regression:explained{HERE}", "Regression: {{cause}}", "rank {{rank}} {{instance}}"
    )
    return (
        page("Run", "One job over all its nodes.", "3h", [*figures(), *efficiency(), *ranks()])
        .with_variable(variable("run", "Run", 'run:mfud_world_size:max{namespace=~"$namespace"}'))
        .annotation(regressions)
    )

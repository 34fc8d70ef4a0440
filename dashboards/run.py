"""Run: how one job does, and where the rest of its peak goes."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import meanings
from dashboards.panels import (
    RATIO,
    Column,
    Panels,
    bars,
    cost,
    figure,
    graph,
    listing,
    marks,
    page,
    phrase,
    price,
    rank_map,
    row_link,
    stack,
    variable,
    verdict,
)

RUN = 'namespace="$namespace",run="$run"'
HERE = f"{{{RUN}}}"
MFU = f"run:mfud_mfu:ratio_rate5m{HERE}"
TOKENS = f"run:mfud_tokens:rate5m{HERE}"
WALL_CLOCK = "It needs 5 minutes of history, and falls in pauses and hangs."


def headline() -> Panels:
    state = meanings.state(RUN)
    calm = f'label_replace({state}, "text", "None", "", "")'
    unknown = f'label_replace(({state}) > 2, "text", "Not known", "", "")'
    fallback = f"or on () {unknown} or on () {calm}"
    return [
        verdict("State", "The worst that any rank is in, or how the run ended.", state, meanings.STATES),
        phrase("Cause", "Of the hang, the crash or the regression.", f"{meanings.cause(RUN)} {fallback}"),
        phrase("Culprit", "Who hangs, failed first or is slow.", f"{meanings.culprit(RUN)} {fallback}"),
    ]


def figures() -> Panels:
    def hours(shares: str = ".*") -> str:
        return meanings.device_hours(RUN, shares=shares)

    training = f"(run:mfud_state:code{HERE} > 0 < 4)"
    return [
        figure(
            "MFU now",
            "Over all nodes and 5 minutes of training time, while all ranks train.",
            RATIO,
            f"{MFU} and {training}",
        ),
        figure("Tokens per second", f"Real tokens of the whole job. {WALL_CLOCK}", "short", TOKENS),
        figure(
            "Coverage",
            "Ranks that are connected or done, over the world size.",
            RATIO,
            f"run:mfud_coverage:ratio{HERE}",
        ),
        figure(
            "Last step",
            "The step that closed the last window.",
            "locale",
            f"max(last_over_time(mfud_step{HERE}[$__range]))",
        ),
        figure(
            "Overall MFU",
            "In all training time of the chosen range.",
            RATIO,
            f"{hours('model')} / ({hours(meanings.PRICED)} > 0)",
        ),
        figure(
            "Overall goodput",
            "Training time over all time, in the chosen range.",
            RATIO,
            f"{hours(meanings.PRICED + '|unpriced')} / ({hours()} > 0) "
            f"unless on () last_over_time(instance_run:mfud_pauses_in_steps:info{HERE}[$__range])",
        ),
        figure("Device-hours", "Those that the run held in the chosen range.", "short", hours()),
        cost(hours()),
    ]


def efficiency() -> Panels:
    recent = f"sum by (share) (sum_over_time({meanings.GROWTH}{HERE}[5m]))"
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
            width=9,
        ),
        stack(
            "Where the peak goes",
            f"Shares of the last 5 minutes of device time. {meanings.SHARES_EXPLAINED}",
            RATIO,
            {"{{share}}": f"({recent} > 0) / on () group_left () sum({recent} > 0)"},
            width=9,
        ).max(1),
        bars(
            "Device-hours",
            f"In the chosen range. {meanings.SHARES_EXPLAINED}",
            "share",
            f"{meanings.device_hours(RUN, 'share')} > 0.005",
            width=6,
        ),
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
        return f"max by (namespace, node, instance) ({series})"

    lag = f"run_rank:mfud_lag:ratio_rate5m{HERE}"
    states = [
        f'{code} * instance_rank:mfud_rank_state:current{{{RUN},state="{word.lower()}"}}'
        for code, (word, _) in meanings.STATES.items()
        if word not in ("Slow", "Gone")
    ]
    states.append(f"0 * run:mfud_silent_node:time{HERE} + 6")
    nodes = [
        Column("State", "none", f"max by (namespace, node, instance) ({' or '.join(states)})", meanings.STATES),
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
            most=0.7,
        ),
        rank_map(
            "Lag by rank",
            "How much longer than the median of its stage a rank takes in forward passes or waits for data, "
            "as a share of the step.",
            f"clamp_min(max by (rank) ({lag}), 0)",
            "Oranges",
            most=0.25,
        ),
        stack(
            "Ranks by state", "Each rank counts once.", "none", {"{{state}}": f"run:mfud_ranks:count{HERE}"}, width=8
        ),
        listing(
            "Nodes",
            "A node's name leads to its devices.",
            {"node": "Node", "instance": "Daemon", "namespace": "Namespace"},
            nodes,
            dict.fromkeys(["node", "instance"], row_link("devices", "namespace", "instance")),
        )
        .span(16)
        .height(8),
        listing(
            "Inputs",
            "What the figures rest on: sources, defaults that stand in for a measurement, and why MFU is missing.",
            {},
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
        "Regressions",
        f"run:mfud_regression:explained{HERE}",
        "Regression: {{cause}}",
        "rank {{rank}} {{node}} {{instance}}",
    )
    return (
        page("Run", "One job over all its nodes.", "3h", [*headline(), *figures(), *efficiency(), *ranks()])
        .with_variable(variable("namespace", "Namespace", "run:mfud_world_size:max"))
        .with_variable(variable("run", "Run", 'run:mfud_world_size:max{namespace="$namespace"}'))
        .with_variable(price())
        .annotation(regressions)
    )

"""Run: how one job does, and where the rest of its peak goes."""

from grafana_foundation_sdk.builders import table
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import meanings
from dashboards.panels import (
    RATIO,
    Column,
    Panels,
    bars,
    cost,
    counts,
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
TRAINING = meanings.training(RUN)
TOKENS = f"run:mfud_tokens:rate5m{HERE}"
WALL_CLOCK = "It needs 5 minutes of history, and falls in pauses."


def headline() -> Panels:
    state = meanings.state(RUN)
    calm = f'label_replace({state}, "text", "None", "", "")'
    unknown = f'label_replace(({state}) > 2 or ({state}) == {meanings.GONE}, "text", "Not known", "", "")'
    fallback = f"or on () {unknown} or on () {calm}"
    return [
        verdict("State", "The worst that any rank is in, or how the run ended.", state, meanings.STATES),
        phrase("Cause", "Of the hang, the crash or the regression.", f"{meanings.cause(RUN)} {fallback}"),
        phrase("Culprit", "Who hangs, failed first or is slow.", f"{meanings.culprit(RUN)} {fallback}"),
    ]


def figures() -> Panels:
    def hours(shares: str = ".*") -> str:
        return meanings.device_hours(RUN, shares=shares)

    return [
        figure(
            "MFU now",
            "Over all nodes and 5 minutes of training time, while all ranks train.",
            RATIO,
            f"{MFU} and {TRAINING}",
        ),
        figure("Tokens per second", f"Real tokens of the whole job. {WALL_CLOCK}", "short", live(TOKENS)),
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


def live(query: str) -> str:
    """Leaves out what a hung or ended run last said."""
    return f"{query} and on () {TRAINING}"


def efficiency() -> Panels:
    def share(shares: str, by: str = "") -> str:
        """Time that a late report moves out of `silent` leaves that below zero."""
        whole = f"sum({meanings.recent(RUN, by='share')} > 0)"
        part = f"sum by ({by}) ({meanings.recent(RUN, shares, 'share')} > 0)"
        return f"{part} / on () group_left () {whole} and on () run:mfud_connected_ranks:count{HERE}"

    timed = f"unless on () instance_run:mfud_pauses_in_steps:info{HERE}"
    return [
        graph(
            "MFU and baseline",
            "The job's MFU over 5 minutes, the mean of its nodes' last windows, what it normally reaches, "
            "and MFU with pauses and hangs counted. Red marks are regressions.",
            RATIO,
            {
                "Baseline": f"max(run:mfud_regression:mfu_before{HERE} or run:mfud_mfu_baseline:avg{HERE})",
                "Wall clock": f"run:mfud_wall_clock_mfu:ratio_rate5m{HERE}",
                "Last window": live(f"avg(mfud_mfu_ratio{HERE})"),
                "MFU": live(MFU),
            },
            width=9,
        ),
        stack(
            "Where the peak goes",
            f"Shares of the last 5 minutes of device time. {meanings.SHARES_EXPLAINED}",
            RATIO,
            {"model": share("model"), "{{share}}": share(f"{meanings.LOST}|unpriced", "share")},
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
                "HFU": live(f"avg(mfud_hfu_ratio{HERE})"),
                "OFU": live(f"avg(mfud_ofu_ratio{HERE})"),
                "Full attention": live(f"avg(mfud_mfu_full_attention_ratio{HERE})"),
            },
            width=8,
        ),
        graph(
            "Step time",
            "Training seconds per optimizer step in the last window, on the slowest node.",
            "s",
            {"Step": live(f"max(mfud_step_duration_seconds{HERE})")},
            width=8,
        ),
        stack(
            "Time by phase",
            "Shares of the last 5 minutes. A pause is booked when it ends, and is `silent` until then.",
            RATIO,
            {
                "train": f"{share(meanings.PRICED + '|unpriced')} {timed}",
                "{{share}}": f"{share(meanings.NOT_TRAINING, 'share')} {timed}",
            },
            width=8,
        ).max(1),
    ]


def nodes() -> Panels:
    def by_node(series: str) -> str:
        return f"max by (namespace, machine, instance) ({meanings.machine(series)})"

    def rank_state(code: int) -> str:
        return f'instance_rank:mfud_rank_state:current{{{RUN},state="{meanings.STATES[code][0].lower()}"}}'

    now = [f"{code} * {rank_state(code)}" for code in meanings.RANK_STATES]
    now.append(f'3 * run:mfud_regression:explained{{{RUN},instance!=""}}')
    now.append(f'{meanings.STARTING} * mfud_mfu_unavailable{{{RUN},reason="warmup"}} and on () {TRAINING}')
    ended = [f"{code} * last_over_time({rank_state(code)}[$__range])" for code in (0, 5)]
    silent = f"0 * run:mfud_silent_node:time{HERE} + 5"
    states = " or ".join(by_node(series) for series in [silent, " or ".join(now), *ended])
    columns = [
        Column("State", "none", states, meanings.STATES),
        Column("Largest lag", RATIO, live(by_node(f"run_rank:mfud_lag:ratio_rate5m{HERE}"))),
        Column("MFU", RATIO, live(by_node(f"mfud_mfu_ratio{HERE}"))),
        Column("Ranks", "none", by_node(f"last_over_time(instance_run:mfud_ranks:count{HERE}[$__range])")),
    ]
    labels = {"machine": "Node", "instance": "Daemon", "namespace": "Namespace"}
    link = {"machine": row_link("devices", "namespace", "instance")}
    description = "Those that the run is on, or has left in the chosen range. A node's name leads to its devices."
    return [listing("Nodes", description, labels, columns, link).span(16).height(8), inputs().span(8).height(8)]


def inputs() -> table.Panel:
    def row(title: str, series: str, label: str) -> str:
        valued = f'label_replace({series}, "value", "$1", "{label}", "(.*)")'
        return f'count by (input, value) (label_replace({valued}, "input", "{title}", "", ""))'

    facts = {"Model": "model_type", "Precision": "precision", "Device": "device_name"}
    facts.update({"FLOPs from": "flops_source", "Peak from": "peak_source"})
    rows = []
    for title, label in facts.items():
        info = f'mfud_run_info{{{RUN},{label}!=""}}'
        rows.append(row(title, f"{info} or on () last_over_time({info}[$__range])", label))
    rows += [
        row("No MFU", f"mfud_mfu_unavailable{HERE}", "reason"),
        row("Assumed", f"mfud_assumption{HERE}", "what"),
        row("Not counted", f"mfud_uncounted{HERE}", "what"),
    ]
    description = "What the figures rest on: sources, defaults that stand in for a measurement, and why MFU is missing."
    columns = [Column("Nodes", "none", " or ".join(rows))]
    return listing("Inputs", description, {"input": "Input", "value": "Is"}, columns, {})


def step() -> Panels:
    def seen(metric: str) -> str:
        return f"{metric}{HERE} and on (namespace, run) (run:mfud_state:code{HERE} > 0 < 4)"

    return [
        stack(
            "Where the step goes",
            "Shares of recent training time, as a mean over nodes. A rank that waits for others does so in its "
            "backward or forward pass.",
            RATIO,
            {"{{part}}": f"avg by (part) ({seen('mfud_step_part_ratio')}) > 0"},
        ).max(1),
        graph(
            "Findings",
            "The largest costs of the run as it is, as shares of recent training time on the node that has most of "
            "each. `mfud status` on that node says what to try. A healthy run has none.",
            RATIO,
            {"{{kind}}": f"max by (kind) ({seen('mfud_finding_ratio')})"},
        ).no_value("None"),
    ]


def ranks() -> Panels:
    lag = f"run_rank:mfud_lag:ratio_rate5m{HERE}"
    return [
        counts(stack("Ranks by state", "Each counts once.", "none", {"{{state}}": f"run:mfud_ranks:count{HERE}"}, 8)),
        rank_map(
            "Lag by rank",
            "How much longer than the median of its stage a rank takes in forward passes or waits for data, "
            "as a share of the step.",
            live(f"clamp_min(max by (rank) ({lag}), 0)"),
            "Oranges",
            most=0.25,
        ),
        rank_map(
            "MFU by rank",
            "Each rank's last window. Ranks wait for each other, so a slow one dims them all: look at the lag.",
            live(f"max by (rank) (mfud_rank_mfu_ratio{HERE})"),
            "Greens",
            most=0.7,
        ),
    ]


def build() -> Dashboard:
    regressions = marks(
        "Regressions",
        f"run:mfud_regression:explained{HERE}",
        "Regression: {{cause}}",
        "rank {{rank}} {{node}} {{instance}}",
    )
    return (
        page(
            "Run",
            "One job over all its nodes.",
            "3h",
            [*headline(), *figures(), *efficiency(), *step(), *ranks(), *nodes()],
        )
        .with_variable(variable("namespace", "Namespace", "run:mfud_world_size:max"))
        .with_variable(variable("run", "Run", 'run:mfud_world_size:max{namespace="$namespace"}'))
        .with_variable(price())
        .annotation(regressions)
    )

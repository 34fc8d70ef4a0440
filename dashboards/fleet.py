"""Fleet: which runs are in trouble, and where the device-hours go."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import meanings
from dashboards.panels import (
    RATIO,
    Column,
    Panels,
    alarm,
    bars,
    by_name,
    cost,
    counts,
    figure,
    graph,
    listing,
    page,
    price,
    row_link,
    stack,
    variable,
)

FLEET = 'namespace=~"$namespace"'
HERE = f"{{{FLEET}}}"
DEVICES = f"run:mfud_devices:sum{HERE}"
STATE = f"run:mfud_state:code{HERE}"
RUN_NAME = "{{run}} {{namespace}}"
RUN_LABELS = {"run": "Run", "namespace": "Namespace"}
TO_RUN = {"run": row_link("run", "namespace", "run")}


def hours(by: str = "", shares: str = ".*") -> str:
    return meanings.device_hours(FLEET, by, shares)


def count(series: str) -> str:
    """Zero where nothing matches, but unknown where no daemon is seen."""
    return f"count({series}) or 0 * count(mfud_build_info or {STATE})"


def without_rank(state: str) -> str:
    return count(f'device:mfud_without_rank:info{{state="{state}"}}')


def headline() -> Panels:
    priced = f"{meanings.LOST}|model"
    return [
        alarm("Stalled or lost", "Runs that hang, or lost ranks in the last hour.", count(f"{STATE} >= 4"), "red"),
        alarm("Slow", "Runs whose MFU is under their baseline now.", count(f"{STATE} == 3"), "orange"),
        alarm(
            "Faulty devices",
            "Those that are lost or throttled, or had an Xid or an uncorrected ECC error in the last 15 minutes.",
            count(f"group without (fault) (run_device:mfud_fault:info{HERE})"),
            "dark-orange",
        ),
        figure(
            "Idle GPUs",
            "In all namespaces: a daemon sees them, with no rank and no work.",
            "none",
            without_rank("idle"),
        ),
        figure(
            "Wall-clock MFU",
            "Model FLOPs over the peak in the chosen time, pauses and hangs included.",
            RATIO,
            f"{hours(shares='model')} / ({hours(shares=priced)} > 0)",
        ),
        figure("Device-hours", "Those that runs held in the chosen time.", "short", hours()),
        figure("Device-hours lost", "Those that did not turn into model FLOPs.", "short", hours(shares=meanings.LOST)),
        cost(hours(shares=meanings.LOST)).title("Cost of those"),
    ]


def runs() -> Panels:
    by = "namespace, run"
    calm = f"group by ({by}) (last_over_time({STATE}[$__range]))"
    explained = meanings.state(FLEET)
    for label, words in [("cause", meanings.cause(FLEET)), ("culprit", meanings.culprit(FLEET))]:
        named = f'label_replace({words} or on ({by}) {calm}, "{label}", "$1", "text", "(.*)")'
        explained += f" * on ({by}) group_left ({label}) {named}"
    baseline = f"{DEVICES} * clamp_min(run:mfud_mfu_baseline:avg - run:mfud_wall_clock_mfu:ratio_rate5m, 0)"
    lost = hours(by, meanings.LOST)
    columns = [
        Column("State", "none", explained, meanings.STATES),
        Column("Device-hours", "short", hours(by)),
        Column("Lost", "short", lost),
        Column("Under baseline", "short", f"max by ({by}) (sum_over_time(({baseline})[$__range:1m]) / 60)"),
        Column("Overall MFU", RATIO, f"{hours(by, 'model')} / ({hours(by, meanings.PRICED)} > 0)"),
        Column("MFU now", RATIO, f"max by ({by}) (run:mfud_mfu:ratio_rate5m{HERE} and {meanings.training(FLEET)})"),
    ]
    description = (
        "Every run of the chosen time. Lost device-hours did not turn into model FLOPs. Under baseline is roughly the "
        "part of them that pauses, hangs and regressions took after the run's first 5 minutes."
    )
    labels = {**RUN_LABELS, "cause": "Cause", "culprit": "Culprit"}
    return [listing("Runs", description, labels, columns, TO_RUN).height(12)]


def accounts() -> Panels:
    by_team = f'label_replace({hours("team")}, "team", "no team", "team", "")'
    by_namespace = f'label_replace({hours("namespace")}, "namespace", "no namespace", "namespace", "")'
    return [
        bars("Device-hours by use", meanings.SHARES_EXPLAINED, "share", f"{hours('share')} > 0.005"),
        bars("By namespace", "Device-hours in the chosen time.", "namespace", by_namespace),
        bars("By team", "Device-hours in the chosen time, by the target label `team`.", "team", by_team),
        stack(
            "Devices by use",
            f"Means over 5 minutes. {meanings.SHARES_EXPLAINED}",
            "short",
            {
                "model": f"{meanings.recent(FLEET, 'model')} / 300",
                "{{share}}": f"{meanings.recent(FLEET, meanings.LOST + '|unpriced', 'share')} / 300 > 0",
            },
        ),
        counts(
            stack(
                "GPUs without a rank",
                "In all namespaces. Untracked ones are busy with something that does not report.",
                "none",
                {"Idle": without_rank("idle"), "Untracked": without_rank("untracked")},
            )
        ),
        by_name(
            graph(
                "MFU by run",
                "The ten largest runs, over 5 minutes of training time.",
                RATIO,
                {RUN_NAME: f"run:mfud_mfu:ratio_rate5m{HERE} and {meanings.training(FLEET)} and topk(10, {DEVICES})"},
            )
        ),
        by_name(
            stack(
                "Devices' worth of peak lost",
                "The ten runs that lose the most at each moment, from a run's fifth minute on.",
                "short",
                {RUN_NAME: f"topk(10, run:mfud_lost_devices:rate5m{HERE})"},
            )
        ),
    ]


def build() -> Dashboard:
    return (
        page("Fleet", "All runs, and where their device-hours go.", "24h", [*headline(), *runs(), *accounts()])
        .with_variable(variable("namespace", "Namespace", "mfud_build_info", all_value=".*"))
        .with_variable(price())
    )

"""`mfud report`. A token costs 50 GFLOP and a device peaks at 1,000 TFLOP/s, so 8,000 tokens a second are 40%."""

import json
import re
import shutil

import pytest
from pytest import approx

from support.journal import EPOCH, SETTINGS, Recording, only_run, report, segments
from support.process import ROOT, mfud

FIXTURE = ROOT / "tests/data/journal/v1"


def test_a_version_1_journal_reads_for_good():
    """The numbers follow from the story in tests/data/journal/README.md."""
    lines = [line for path in segments(FIXTURE) for line in path.read_text().splitlines()]
    kinds = {"mfud_journal", "config", "state", "settings", "hello", "step", "bye", "disconnect", "devices"}
    assert {json.loads(line)["type"] for line in lines} == kinds
    answer = report(FIXTURE)
    runs = {run["run"]: run for run in answer["runs"]}
    assert (answer["warnings"], list(runs)) == ([], ["declared", "config", "adapter"])

    run = runs["declared"]
    training_seconds = 19 + 10 * 1.25 + 10 + 10
    assert (run["state"], run["steps"], run["tokens"]) == ("finished", 50, 2 * 50 * 8000)
    assert run["mfu"] == approx(49 * 0.4 / training_seconds)
    assert run["goodput"] == approx(training_seconds / (training_seconds + 20 + 30))
    assert run["joules"] == approx(2 * 690 * (training_seconds - 1), rel=1e-3)
    assert (run["peak_memory_bytes"], run["ofu"]) == (60000 * 2**20, approx(0.5))
    assert [(it["step"], it["cause"], it["rank"]) for it in run["regressions"]] == [(21, "data_wait", 1)]
    assert [it["step"] for it in run["windows"]] == [*range(2, 41), *range(46, 56)]

    # Two layers of attention and gated MLP, the output head, and the whole square of attention.
    forward = 2 * (2 * (4 * 64 * 64 + 3 * 64 * 128) + 64 * 100) + 2 * 4 * 64 * 128
    assert (runs["config"]["state"], runs["config"]["mfu_full_attention"]) == (
        "lost",
        approx(3 * forward * 1280 / 1e10),
    )
    assert runs["adapter"]["tokens"] == 12800
    assert runs["adapter"]["mfu"] > 1e6 * 1280 / 1e10


def test_a_journal_reads_alike_however_it_arrives(tmp_path):
    expected = report(FIXTURE)
    joined = "".join(path.read_text() for path in segments(FIXTURE))
    assert json.loads(mfud("report", "--json", "-", input=joined).stdout) == expected
    assert report(*reversed(segments(FIXTURE)), FIXTURE) == expected

    joined = joined.replace('"aliases":', '"a_later_key":1,"aliases":')
    later = [{**json.loads(line), "a_later_field": 1} for line in joined.splitlines()]
    later.insert(5, {"type": "a_later_kind", "time": "x"})
    text = "".join(json.dumps(record, sort_keys=True) + "\r\n\r\n" for record in later)
    (tmp_path / "edited.txt").write_text(text, encoding="utf-8-sig")
    answer = report(tmp_path / "edited.txt")
    assert (answer["runs"], "unknown `type`" in answer["warnings"][0]) == (expected["runs"], True)


def test_cold_start_stands_apart_from_the_steady_state(tmp_path):
    Recording().start(warmup_seconds=20).train([4] + [1] * 16).leave().write(tmp_path)
    run = only_run(tmp_path)
    assert run["cold_start"] == approx({"warmup_seconds": 20, "windows": 1, "mfu": 0.1, "step_seconds": 4})
    assert (run["steady_state"]["windows"], run["steady_state"]["mfu"]) == (16, approx(0.4))
    assert (run["mfu"], run["goodput"], run["started"], run["ended"]) == (approx(0.34), 0.5, EPOCH, EPOCH + 40)
    assert mfud("report", tmp_path).stdout.splitlines() == [
        "r: finished, 1 device, started 2027-01-15 08:00:00 UTC",
        "bf16 peak 1,000 TFLOP/s",
        "",
        "  MFU           34%",
        "  Per device    6,800 tokens/s, 340.00 TFLOP/s",
        "  Work          18 steps, 144,000 tokens, 1.18 s a step",
        "  Time          40 s, 50% of it training (goodput)",
        "  Cold start    20 s of warm-up; then MFU 10%, 4 s a step in the first window",
        "  Steady state  MFU 40% ± 0.00, 1 s a step over 16 windows",
        "",
        "Where the peak went",
        "  model FLOPs           17.0%  ███████",
        "  warm-up               50.0%  ████████████████████",
        "  remainder             33.0%  █████████████",
        "",
        "Assumed: batches hold no padding.",
    ]


def test_nodes_merge_by_their_sums_and_share_one_regression(tmp_path):
    for name, ranks, peak, skew in [("a", [0, 1], 1000, 0), ("b", [2, 3], 500, -300)]:
        node = Recording(name, start=skew).start(ranks, world_size=4, device={"peak_tflops": peak}).train([1] * 30)
        node.train([2] * 10, data_wait={3: 1}).train([1] * 10).leave().write(tmp_path / name)
    run = only_run(tmp_path / "a", tmp_path / "b")
    assert run == only_run(tmp_path)
    assert (run["nodes"], run["devices"], run["steps"], run["tokens"]) == (2, 4, 51, 4 * 51 * 8000)
    assert run["mfu"] == approx(4 * 50 * 400 / (3000 * 60))
    assert [(it["step"], it["ranks"]) for it in run["windows"]] == [(step, 4) for step in range(2, 52)]
    assert run["windows"][0]["mfu"] == approx(1600 / 3000)
    assert [(it["step"], it["cause"], it["rank"]) for it in run["regressions"]] == [(32, "data_wait", 3)]
    assert [(it["host"], it["data_wait_seconds"]) for it in run["ranks"]] == [("a", 0), ("a", 0), ("b", 0), ("b", 10)]

    alone = only_run(tmp_path / "a")
    assert (alone["regressions"][0]["cause"], "2 of 4 ranks" in alone["notes"][0]) == ("unknown", True)


def test_a_further_drop_ends_the_regression_that_it_replaces(tmp_path):
    node = Recording().start([0, 1, 2], world_size=3).train([1] * 30).train([1.5] * 10)
    node.train([3] * 10, data_wait={2: 1.5}).train([1] * 10).write(tmp_path)
    first, second = only_run(tmp_path)["regressions"]
    assert (first["step"], first["ended_step"], second["step"], second["cause"]) == (32, 42, 42, "data_wait")


def test_no_rank_is_blamed_where_every_node_waits(tmp_path):
    for rank in range(3):
        node = Recording(f"n{rank}").start([rank], world_size=3).train([1] * 30)
        node.train([2] * 10, data_wait={rank: 1}).write(tmp_path)
    assert [(it["cause"], it["rank"]) for it in only_run(tmp_path)["regressions"]] == [("data_wait", None)]


def test_a_second_start_is_a_run_of_its_own_and_a_resume_is_not(tmp_path):
    for start, first_step, pace, steps in [(0, 0, 1, 9), (100, 0, 2, 9), (200, 5, 4, 7)]:
        for rank in range(2):
            name = f"{start}-{rank}"
            node = Recording(name, start).start([rank], world_size=2, attempt=name, first_step=first_step)
            node.train([pace] * steps).leave().write(tmp_path / name)
    first, second = report(tmp_path)["runs"]
    assert (first["nodes"], first["mfu"], second["nodes"]) == (2, approx(0.4), 2)
    assert [(it["step"], it["ranks"], it["step_seconds"]) for it in second["windows"]] == [
        *[(step, 2, 2) for step in range(2, 11)],
        *[(step, 2, 4) for step in range(7, 14)],
    ]


def test_a_report_holds_more_runs_and_regressions_than_a_daemon_remembers(tmp_path):
    node = Recording().start(run="long").train([1] * 110)
    for _ in range(70):
        node.train([2] * 6 + [1] * 12)
    node.leave()
    for number in range(300):
        node.start(run=f"short-{number}").train([1]).leave()
    node.start(run="long", first_step=2000).train([1]).leave().write(tmp_path)
    runs = report(tmp_path)["runs"]
    assert (len(runs), len(runs[0]["regressions"]), runs[0]["steps"]) == (301, 70, 111 + 70 * 18 + 2)
    assert only_run(tmp_path, "--run", "short-7")["tokens"] == 16000
    assert "try: long" in mfud("report", tmp_path, "--run", "lnog", check=False).stderr


def test_flags_replace_the_daemons_settings(tmp_path):
    Recording().start(flops_per_token=None, device=None, seq_len=8192).train([1] * 10).leave().write(tmp_path)
    run = only_run(tmp_path)
    assert (run["mfu"], run["tokens_per_second_per_device"]) == (None, 8000)
    assert [gap["reason"] for gap in run["mfu_unavailable"]] == ["no_model", "unknown_device"]
    run = only_run(tmp_path, "--model", "llama-3.1-8b", "--peak-tflops", 1000, "--expect-mfu", "60%")
    weights = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336) + 4096 * 128256
    assert run["mfu_full_attention"] == approx((6 * weights + 12 * 32 * 4096 * 8192) * 8000 / 1e15)
    assert run["regressions"][0]["baseline"] == 0.6


def test_a_flag_that_changes_nothing_is_named(tmp_path):
    Recording().start().train([1]).write(tmp_path)
    answer = report(tmp_path, "--peak-tflops", 1, "--seq-len", 8)
    assert (answer["runs"][0]["mfu"], answer["runs"][0]["state"]) == (approx(0.4), "open")
    assert ["--peak-tflops" in answer["warnings"][0], "training logs" in answer["warnings"][1]] == [True, True]


def settings_line(**changes):
    return json.dumps({"type": "settings", "time": EPOCH, "settings": {**SETTINGS, **changes}}).encode()


@pytest.mark.parametrize(
    "damage",
    [
        b"\0" * 500,
        b'{"type":"step","time":1e999}',
        b"\xff\xfe",
        b"[" * 100_000,
        b'{"type":"disconnect","time":1e308,"connection":7}',
        settings_line(peak_tflops=1e308),
        settings_line(expect_mfu=40),
    ],
    ids=lambda damage: repr(damage[:60]),
)
def test_a_damaged_line_costs_only_its_resolution(tmp_path, damage):
    (path,) = segments(Recording().start().train([1] * 10).leave().write(tmp_path))
    lines = path.read_bytes().split(b"\n")
    path.write_bytes(b"\n".join([*lines[:8], damage, *lines[9:]]))
    answer = report(path)
    (run,) = answer["runs"]
    assert (run["tokens"], run["mfu"], len(run["windows"])) == (88000, approx(0.4), 9)
    assert "line 9" in answer["warnings"][0]


def test_a_reading_that_no_device_gives_is_unknown(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    for path in segments(tmp_path):
        path.write_text(path.read_text().replace('"power_watts":', '"power_watts":-'))
    run = only_run(tmp_path, "--run", "declared")
    assert (run["joules"], run["ofu"]) == (None, approx(0.5))


def test_a_lost_config_gives_no_mfu_rather_than_another_models(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    for path in segments(tmp_path):
        path.write_text("".join(it for it in path.read_text().splitlines(True) if '"type":"config"' not in it))
    run = only_run(tmp_path, "--run", "config", "--model", "llama-3.1-8b")
    assert (run["mfu"], run["tokens"]) == (None, 12800)


def test_what_cannot_be_read_is_refused_by_name(tmp_path):
    def refusal(path):
        done = mfud("report", path, check=False)
        assert (done.returncode, done.stdout, str(path) in done.stderr) == (2, "", True)
        return done.stderr

    assert "No such file" in refusal(tmp_path / "absent")
    assert "holds no journal" in refusal(tmp_path)
    (tmp_path / "new.jsonl").write_text('{"type":"mfud_journal","v":2,"mfud":"3.1.0"}\n')
    for path in [tmp_path, tmp_path / "new.jsonl"]:
        assert "version 2, written by mfud 3.1.0" in refusal(path)
    # As `>` writes it in Windows PowerShell.
    (tmp_path / "new.jsonl").write_text(segments(FIXTURE)[0].read_text(), encoding="utf-16")
    for path in [tmp_path, tmp_path / "new.jsonl"]:
        assert "saved as UTF-16" in refusal(path)


def test_a_name_stays_text(tmp_path):
    Recording().start(run="a\x1b[2J\nb").train([1]).write(tmp_path)
    assert mfud("report", tmp_path).stdout.startswith("a\\u{1b}[2J\\nb: not ended")


def test_the_page_is_one_file_and_replaces_no_log(tmp_path):
    journal = Recording().start(run="</script><script>alert(1)").train([1] * 5).write(tmp_path / "journal")
    page = tmp_path / "report.html"
    assert "MFU           40%" in mfud("report", journal, "--html", page).stdout
    for text in [page.read_text(), mfud("report", journal, "--html", "-").stdout]:
        assert "alert(1)" in text
        assert not re.search(r"<script>alert|<link[^>]*stylesheet|\bsrc=", text)

    log = tmp_path / "a.log"
    log.write_text("precious")
    assert (mfud("report", "--html", log, journal, check=False).returncode, log.read_text()) == (2, "precious")


def test_a_log_has_no_dates_and_compares_with_a_journal(tmp_path):
    """The log prints 8,192 tokens/s per device for steps 2 to 20, and then 6,554 for ten."""
    log = ROOT / "tests/data/logs/torchtitan.log"
    flags = ["--flops-per-token", 50e9, "--peak-tflops", 1000, "--devices", 8, "--seq-len", 8192]
    flags += ["--global-batch-size", 16]
    run = only_run(log, *flags)
    assert (run["run"], run["started"], run["windows"][0]["time"]) == ("torchtitan", None, None)
    assert run["cold_start"]["mfu"] == approx(0.4096)
    assert run["steady_state"]["tokens_per_second_per_device"] == approx(2 / (1 / 8192 + 1 / 6554))
    piped = json.loads(mfud("report", "--json", "-", *flags, input=log.read_text()).stdout)
    assert piped["runs"] == [{**run, "run": "stdin"}]

    journal = Recording().start().train([1] * 5).write(tmp_path)
    answer = json.loads(mfud("compare", "--json", journal, log, *flags).stdout)
    assert answer["runs"][1]["throughput_ratio"] == approx(2 / (1 / 8192 + 1 / 6554) / 8000)
    assert answer["warnings"] == []

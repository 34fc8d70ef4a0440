"""`mfud compare`."""

import json
import statistics

import pytest
from pytest import approx

from support.journal import Recording
from support.process import ROOT, mfud


def journal(folder, paces, tokens=8000, start=0, **hello):
    """A run whose first window is far slower than the rest, which no comparison may be swayed by."""
    return Recording(folder.name, start).start(**hello).train([30, *paces], tokens).leave().write(folder)


def compare(*args):
    done = mfud("compare", "--json", *args, check=False)
    return done.returncode, json.loads(done.stdout)


def test_a_sweep_shows_its_ratios_and_what_differs(tmp_path):
    config = {**json.loads((ROOT / "tests/data/flops/configs/mixtral-8x7b.json").read_text()), "num_hidden_layers": 2}
    hello = {"flops_per_token": None, "seq_len": 1000}
    paths = [
        journal(tmp_path / "a", [1] * 10, model=config, device={"name": "h100-sxm", "peak_tflops": 1000}, **hello),
        journal(tmp_path / "b", [1] * 10, model=config, device={"name": "other", "peak_tflops": 500}, **hello),
        journal(tmp_path / "c", [2] * 10, model={**config, "num_hidden_layers": 3}, parallel={"ep": 8}, **hello),
    ]
    code, answer = compare(*paths)
    assert (code, answer["check"]) == (0, None)
    assert [run["throughput_ratio"] for run in answer["runs"]] == approx([1, 1, 0.5])
    assert [run["mfu_ratio"] for run in answer["runs"][:2]] == approx([1, 2])
    assert answer["differences"] == {
        "device_name": ["h100-sxm", "other", None],
        "model.num_hidden_layers": [2, 2, 3],
        "parallel.ep": [1, 1, 8],
        "peak_tflops": [1000, 500, 1000],
    }
    rows = [line.split() for line in mfud("compare", *paths).stdout.splitlines()]
    assert ["parallel.ep", "1", "1", "8"] in rows
    assert ["to", "the", "first", "1.000", "1.000", "0.500"] in rows


def test_the_interval_is_students_over_ten_batches(tmp_path):
    rates = [7800, 8100, 7900, 8300, 8000, 7700, 8200, 8050, 7950, 8000]
    node = Recording("noisy").start().train([30])
    for rate in rates:
        node.train([1] * 5, tokens=rate)
    paths = [journal(tmp_path / "quiet", [1] * 50, tokens=4000), node.write(tmp_path / "noisy")]
    _, answer = compare(*paths)
    margin = 2.262 * statistics.stdev(rates) / 10**0.5
    noisy = answer["runs"][1]
    assert noisy["tokens_per_second_per_device_margin"] == approx(margin)
    assert (noisy["mfu_ratio"], noisy["mfu_ratio_margin"]) == approx((2, margin / 4000))
    assert answer["differences"] == {"batch_tokens_per_device": [4000, 8000]}
    assert "within the interval" in mfud("compare", *reversed(paths), "--fail-below", "50.1%").stdout


@pytest.mark.parametrize(("tokens", "code"), [(9000, 0), (7680, 0), (7600, 1), (7000, 1)])
def test_the_exit_code_judges_the_last_run_against_the_first(tmp_path, tokens, code):
    paths = [journal(tmp_path / name, [1] * 5, count) for name, count in [("a", 8000), ("b", 100), ("c", tokens)]]
    done = mfud("compare", *paths, "--fail-below", "5%", check=False)
    assert (done.returncode, done.stdout.splitlines()[-1].split(":")[0]) == (code, ["Passed", "Failed"][code])


def test_throughput_is_judged_on_request_or_for_want_of_mfu(tmp_path):
    base = journal(tmp_path / "base", [1] * 5)
    smaller = journal(tmp_path / "smaller", [2] * 5, device={"peak_tflops": 500})
    unknown = journal(tmp_path / "unknown", [2] * 5, device=None)
    assert compare(base, smaller, "--fail-below", "5%")[0] == 0
    assert compare(base, smaller, "--fail-below", "5%", "--metric", "throughput")[0] == 1
    code, answer = compare(base, unknown, "--fail-below", "5%")
    assert (code, answer["check"]["metric"], answer["runs"][1]["mfu_ratio"]) == (1, "throughput", None)
    done = mfud("compare", base, unknown, "--fail-below", "5%", "--metric", "mfu", check=False)
    assert (done.returncode, f"{unknown} has no MFU" in done.stderr) == (2, True)


def test_one_folder_gives_its_runs_in_the_order_of_time(tmp_path):
    journal(tmp_path / "b", [1] * 5)
    later = journal(tmp_path / "a", [2], start=500)
    _, answer = compare(tmp_path)
    assert [(run["mfu"], run["mfu_margin"] is None) for run in answer["runs"]] == [(0.4, False), (0.2, True)]
    assert "holds 2 runs" in mfud("compare", tmp_path, later, "--fail-below", "5%", check=False).stderr
    assert "only one run" in mfud("compare", later, check=False).stderr

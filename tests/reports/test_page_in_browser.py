"""The status page and the HTML report, in headless Chromium."""

# ruff: noqa: RUF001

import re

import pytest
from playwright.sync_api import expect

from support.browser import Tab, chromium
from support.journal import Recording
from support.process import ROOT, eventually, mfud

pytestmark = pytest.mark.heavy

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)><!-- &amp; #?"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    tabs = []

    def open_tab(url, **options):
        tabs.append(Tab(browser, url, **options))
        return tabs[-1].page

    yield open_tab
    for tab in tabs:
        tab.page.close()
        assert tab.problems == []
        assert all(url.startswith(tab.requests[0].split("#")[0]) for url in tab.requests)


def starve(daemon, run="r", pause="eval"):
    """Two ranks at 40%, with a 20 s pause after step 200. After step 300 rank 1 adds 0.25 s of waiting to each step."""
    ranks = [daemon.rank(run=run, rank=number, world_size=2) for number in range(2)]
    eventually(lambda: len(daemon.runs().get(run, {}).get("ranks", [])) == 2)
    for step in [0, 1, *range(10, 401, 10)]:
        late, paused = 0.25 * max(step - 300, 0), 20 * (step > 200)
        for number, rank in enumerate(ranks):
            rank.report(step, step + late + paused, 8000 * step, data_wait=late * number, paused={pause: paused})
    daemon.until("mfud_step", 400, run=run)
    return ranks


def box(page, selector):
    return page.locator(selector).evaluate("shape => { const b = shape.getBBox(); return [b.x, b.x + b.width] }")


def test_the_page_follows_a_daemon_from_empty_to_gone_and_back(daemon, visit):
    page = visit(daemon.url)
    expect(page.locator("h1")).to_have_text("No run is reporting")
    expect(page.locator(".welcome")).to_contain_text("mfud run -- python train.py")

    rank = daemon.rank()
    expect(page.locator(".verdict")).to_contain_text("Warming up")
    rank.steady([0, 1, 10])
    expect(page.locator(".mfu strong")).to_have_text("40.0%")
    expect(page).to_have_title("40.0% · r · mfud")
    page.get_by_role("button", name="Goodput").click()
    rank.report(20, 30, 160_000)
    expect(page.locator(".mfu strong")).to_have_text("20.0%")
    expect(page.get_by_role("button", name="Goodput")).to_be_focused()

    daemon.kill()
    expect(page.locator(".notice.bad")).to_contain_text("The daemon does not answer")
    expect(page.locator("main.stale .mfu strong")).to_have_text("20.0%")
    daemon.start()
    expect(page.locator("h1")).to_have_text("No run is reporting")
    expect(page.locator(".notice.bad")).to_have_count(0)


def test_a_regression_is_drawn_where_it_happened_and_explained(daemon, visit):
    starve(daemon)
    page = visit(daemon.url)
    expect(page.locator(".mfu strong")).to_have_text("32.0%")
    expect(page.locator(".verdict")).to_contain_text("MFU fell from 40% to 32% at step 310: rank 1 waits for data 20%")
    expect(page.locator(".ranks tr.warning td").first).to_have_text("1")
    # The whole run has 445 s on each of two ranks, one of which waits for 25 s.
    shares = ["Model FLOPs32.0%35.9%", "Data wait10.0%2.8%", "Warm-up–0.2%", "Pause: eval–4.5%"]
    expect(page.locator(".breakdown tbody tr")).to_have_text([*shares, re.compile("^Remainder.*58.0%56.6%")])
    expect(page.locator(".fraction.numbers span")).to_have_text(
        ["160,000 tokens × 50.00 GFLOP", "1,000 TFLOP/s × 25 device-seconds"]
    )

    # After warm-up the run trains for 199 s, pauses for 20, trains for 100, and is slow for 125.
    left, right = box(page, "path.value")
    for band, seconds in ("rect.pause", [199, 219]), ("rect.regression", [319, 444]):
        assert [444 * (x - left) / (right - left) for x in box(page, band)] == pytest.approx(seconds, abs=0.5)
    expect(page.locator(".chart :is(.pause-label, .regression-label)")).to_have_text(["Data wait, rank 1", "eval"])
    page.locator("rect.regression").hover(force=True)
    expect(page.locator(".tooltip")).to_contain_text("MFU32.0%Baseline40.0%")

    page.get_by_role("button", name="Whole run").click()
    expect(page.locator(".mfu strong")).to_have_text("37.6%")  # 0.4 * 399 / 424
    page.get_by_role("button", name="Goodput").click()
    expect(page.locator(".fraction.numbers span")).to_have_text(["424 s", "445 s"])


def test_names_stay_text_on_the_page_and_in_a_report(serve, visit, tmp_path):
    daemon = serve("--journal", tmp_path / "journal")
    daemon.rank(run="0", device={"name": MARKUP}).steady([0, 1, 10])
    ranks = starve(daemon, MARKUP, pause=MARKUP)

    def check(page):
        expect(page.locator(".verdict")).to_contain_text(MARKUP)
        page.locator(".runs a", has_text="<script>").click()
        expect(page.locator("h1")).to_have_text(MARKUP)
        expect(page.locator(".mfu strong")).to_have_text("37.6%")
        expect(page.locator(".breakdown")).to_contain_text(f"Pause: {MARKUP}")
        expect(page.locator(".regressions li b")).to_have_text("Data wait, rank 1")
        expect(page.locator(".chart :is(rect.pause, rect.regression)")).to_have_count(2)
        expect(page.locator("#page :is(script, img)")).to_have_count(0)

    for rank in ranks:
        rank.bye()
    check(visit(daemon.url))
    assert daemon.stop() == 0
    mfud("report", tmp_path / "journal", "--html", tmp_path / "report.html")
    check(visit((tmp_path / "report.html").as_uri() + "#run=0"))


def test_the_report_of_a_log_has_a_chart_but_no_clock_and_no_verdict_without_a_baseline(visit, tmp_path):
    flags = ["--model", "llama-3.1-8b", "--device", "h100-sxm", "--seq-len", 8192, "--devices", 8]
    mfud("report", ROOT / "tests/data/logs/torchtitan.log", "--html", tmp_path / "report.html", *flags)
    page = visit((tmp_path / "report.html").as_uri())
    expect(page.locator(".verdict b")).to_have_text("No baseline")
    page.locator(".chart").hover()
    expect(page.locator(".tooltip")).to_have_text(re.compile(r"^Step \d+MFU\d"))


def test_absent_and_doubtful_figures_say_why(serve, visit):
    daemon = serve("--stall-after", "1h")
    daemon.rank(run="cpu", device={"name": "Abacus"}).steady([0, 1, 10, 20])
    daemon.rank(run="fast", simulated=True).steady([0, 1, 10], tokens_per_step=50_000)
    daemon.rank(run="part", world_size=4, flops_per_token=None, model="llama-3.1-8b", seq_len=2048).steady([0, 1, 10])

    page = visit(f"{daemon.url}/#run=cpu")
    expect(page.locator(".verdict")).to_contain_text("No peak is known for Abacus")
    expect(page.locator(".mfu strong")).to_have_text("unknown")
    expect(page.locator(".legend")).to_have_text("Tokens/s per device")
    page.get_by_role("button", name="OFU").click()
    expect(page.locator(".working")).to_contain_text("No counter of this run's devices gives it")

    page.get_by_role("link", name="fast").click()
    expect(page.locator(".mfu.implausible strong")).to_have_text("250.0%")
    expect(page.locator(".verdict.bad b")).to_have_text("Implausible")
    expect(page.locator(".badge.simulated")).to_be_visible()

    page.get_by_role("link", name="part").click()
    expect(page.locator("main .notice")).to_have_text(
        [re.compile("fills its.*no padding"), re.compile("1 of the job's 4")]
    )
    expect(page.locator(".badge.simulated")).to_have_count(0)


def test_a_stalled_run_shows_no_stale_mfu(serve, visit):
    daemon = serve("--stall-after", "200ms")
    daemon.rank().steady([0, 1, 10], 8, 0.001)
    daemon.until("mfud_mfu_unavailable", reason="stalled")
    page = visit(daemon.url)
    expect(page.locator(".verdict.bad")).to_contain_text("Rank 0 has stopped reporting")
    expect(page.locator(".tiles b:not(.absent)")).to_have_count(0)


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_many_runs_and_a_thousand_ranks_fit_the_screen(serve, visit, width, scheme):
    daemon = serve("--linger", "1h")
    for number in range(60):
        rank = daemon.rank(run=f"sweep-{number}-" + "x" * 200)
        rank.steady([0, 1, 10])
        rank.bye()
    eventually(lambda: sum(run["ended"] is not None for run in daemon.runs().values()) == 60)
    # One at a time, so that the test needs no more open files than usual. Rank 0 stays, or each would be a new run.
    first = daemon.rank(run="large", world_size=1024)
    first.steady([0, 1, 10])
    for number in range(1, 1024):
        rank = daemon.rank(run="large", rank=number, world_size=1024)
        rank.steady([0, 1, 10])
        rank.close() if number == 777 else rank.bye()
    eventually(lambda: len(daemon.runs()["large"]["ranks"]) == 1024, timeout=120)
    first.bye()
    eventually(lambda: (run := daemon.runs().get("large")) and run["ended"] and len(run["ranks"]) == 1024, timeout=120)

    page = visit(f"{daemon.url}/#run=large", width=width, color_scheme=scheme)
    expect(page.locator(".runs a")).to_have_count(61)
    expect(page.locator(".squares i")).to_have_count(1024)
    expect(page.locator(".ranks tbody tr")).to_have_count(16)
    expect(page.locator(".ranks tr.bad td").first).to_have_text("777")
    page.get_by_role("button", name="Show all 1,024").click()
    expect(page.locator(".ranks tbody tr")).to_have_count(1024)
    page.get_by_role("link", name="sweep-7-").click()
    expect(page.locator("h1")).to_contain_text("sweep-7-")
    assert page.locator("html").evaluate("html => html.scrollWidth") == width
    background = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    assert (int(re.findall(r"\d+", background)[0]) > 128) == (scheme == "light")


def test_a_run_that_is_not_here_is_said_to_be_so(daemon, visit):
    daemon.rank().steady([0, 1, 10])
    page = visit(f"{daemon.url}/#run=mistyped")
    expect(page.locator("h1")).to_have_text("The run mistyped is not here")
    page.locator(".runs a").click()
    expect(page.locator("h1")).to_have_text("r")


def test_a_report_opens_each_namesake_and_its_chart_reads_by_key_and_by_tap(visit, tmp_path):
    node = Recording().start().train([1] * 40).leave().start().train([2] * 30).leave("disconnect")
    mfud("report", node.write(tmp_path), "--html", tmp_path / "report.html")
    page = visit((tmp_path / "report.html").as_uri(), has_touch=True)
    page.get_by_role("link", name="r (2)").click()
    expect(page.locator(".mfu strong")).to_have_text("20.0%")
    expect(page.locator(".verdict.bad")).to_contain_text("Ended without finishing")
    for key, step in [("End", 31), ("ArrowLeft", 30), ("Home", 2)]:
        page.locator(".chart").press(key)
        expect(page.locator(".tooltip b").first).to_have_text(f"Step {step}")
    page.locator(".chart").press("Escape")
    expect(page.locator(".tooltip")).to_have_count(0)
    page.locator(".chart").tap()
    expect(page.locator(".tooltip")).to_contain_text("20.0%")

"""Files that are cut, foreign or spelt another way, and names that must stay text."""

import gzip
import html.parser
import json

import pytest

from support.process import ROOT, mfud
from support.traces import GEMM, Trace, profile, recorded

PACKED = recorded("llama_graphs").read_bytes()
PLAIN = gzip.decompress(PACKED)
HOSTILE = "elementwise_kernel \x1b[31m\n</td></svg><script>alert(1)</script>&amp;\u202e"


def refusal(*args):
    done = mfud("profile", *args, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    return done.stderr


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (PLAIN[: len(PLAIN) // 2], "cut short"),
        (PLAIN.rstrip()[:-1], "cut short"),
        (PACKED[: len(PACKED) // 2], "cut short"),
        (PACKED[:-4], "cut short"),
        (PACKED[:-8] + bytes(8), "damaged"),
        (PLAIN.replace(b'"dur":', b'"dur"', 1), "damaged: expected `:` at line"),
        (b"\n" * 300_000 + PLAIN.replace(b"{", b"{,", 1), "at line 30000"),
        (PLAIN + PLAIN, "more follows its end"),
        (b"", "empty"),
        (b"SQLite format 3\0", "neither JSON nor gzipped JSON"),
        (PLAIN.decode().encode("utf-16"), "UTF-16"),
        (b'{"model_type": "llama"}', "no list `traceEvents`"),
        (b'{"step": 1}\n{"step": 2}\n', "no list `traceEvents`"),
        (b"[1, 2]", "no list `traceEvents`"),
        ((ROOT / "tests/data/operators/conv.json.gz").read_bytes(), "no trace of PyTorch's profiler"),
        (b'{"traceEvents": [{"ph": "X", "name": "fusion.1", "ts": 1, "dur": 2}]}', "none of its events"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, words):
    (tmp_path / "bad.json").write_bytes(content)
    message = refusal(recorded("llama_graphs"), tmp_path / "bad.json")
    assert "bad.json: " in message and words in message


def test_a_missing_file_and_an_empty_folder(tmp_path):
    assert "absent.json: No such file" in refusal(tmp_path / "absent.json")
    assert "the folder has no file" in refusal(tmp_path)


def respelt(change):
    trace = json.loads(PLAIN)
    for event in trace["traceEvents"]:
        change(event)
    return json.dumps(trace).encode()


def as_in_2021(event):
    names = {"kernel": "Kernel", "gpu_memcpy": "Memcpy", "gpu_memset": "Memset", "cuda_runtime": "Runtime"}
    event.update(cat=names.get(event.get("cat"), event.get("cat")), tid=f"stream {event['tid']}")


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        b"\xef\xbb\xbf" + PLAIN.replace(b"\n", b"\r\n"),
        gzip.compress(PLAIN[:1000]) + gzip.compress(PLAIN[1000:]),
        json.dumps(json.loads(PLAIN), sort_keys=True).encode(),
        json.dumps({**json.loads(PLAIN), "traceEvents": json.loads(PLAIN)["traceEvents"][::-1]}).encode(),
        PLAIN.replace(b'"args": {', b'"args": {"device": 0, "device": 0, '),
        PLAIN.replace(b"Torch-Compiled Region", b"Torch\xff\tRegion"),
        respelt(as_in_2021),
        respelt(lambda event: event.update(ts=str(event["ts"]))),
    ],
    ids=["plain", "windows", "two-members", "sorted", "reversed", "repeated", "no-utf-8", "2021", "quoted"],
)
def test_another_spelling_gives_the_same_result(tmp_path, content):
    (tmp_path / "trace").write_bytes(content)
    with (tmp_path / "trace").open() as stdin:
        (rank,), (clean,) = profile("-", stdin=stdin)["ranks"], profile(recorded("llama_graphs"))["ranks"]
    for key in ("steps", "traced", "traced_step", "kernels"):
        assert rank[key] == pytest.approx(clean[key], abs=1e-8)


def test_a_file_reads_the_same_wherever_its_first_256_kib_end(tmp_path):
    event = b'{"cat": "kernel", "name": "\\u00e9", "ts": 1.5e1, "dur": 20, "args": {"a": [true, -2.5e+3, -1]}}'
    trace = b'{"baseTimeNanoseconds": 1234, "other": -1.5E-3, "traceEvents": [' + event + b", " + event + b"]}"
    for cut in range(len(trace) + 1):
        (tmp_path / f"{cut}.json.gz").write_bytes(gzip.compress(b" " * ((256 << 10) - cut) + trace))
    assert [rank["kernels"] for rank in profile(tmp_path)["ranks"]] == [{"other": pytest.approx(40e-6)}] * (cut + 1)


def hostile_trace(folder):
    trace = Trace()
    trace.header["deviceProperties"][0]["name"] = HOSTILE
    with trace.step(1), trace.within(f"aten::{HOSTILE}"):
        trace.kernel(HOSTILE, 10)
        trace.kernel(GEMM, 5)
    return trace.write(folder / "<b>\x1b.json")


def test_names_stay_text_in_a_terminal(tmp_path):
    path = hostile_trace(tmp_path)
    text = mfud("profile", path, "--baseline", recorded("llama_graphs")).stdout
    assert "\x1b" not in text and "\u202e" not in text and r"\u{1b}[31m\n</td>" in text
    assert profile(path)["ranks"][0]["largest"][0]["name"] == HOSTILE


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_a_page_that_needs_nothing_else(tmp_path):
    page = Page(mfud("profile", hostile_trace(tmp_path), "--baseline", recorded("llama_graphs"), "--html", "-").stdout)
    assert "</td></svg><script>alert(1)</script>&amp;" in page.text and "<b>" in page.text
    assert "path" in page.tags and "script" not in page.tags and not page.attributes & {"src", "href"}


def test_the_page_never_replaces_a_trace(tmp_path):
    (tmp_path / "rank0.json").write_bytes(PLAIN)
    assert "only a file whose name ends in .html" in refusal(
        "--html", tmp_path / "rank0.json", recorded("llama_graphs")
    )
    assert (tmp_path / "rank0.json").read_bytes() == PLAIN


@pytest.mark.heavy
def test_the_page_in_a_browser(tmp_path):
    from support.browser import Tab, chromium

    mfud("profile", hostile_trace(tmp_path), "--html", tmp_path / "page.html")
    with chromium() as browser:
        tab = Tab(browser, (tmp_path / "page.html").as_uri(), width=420)
        kernels = tab.page.get_by_role("img", name="Kernels over time")
        lane, products = kernels.bounding_box(), kernels.locator("path.of-matmul")
        assert products.evaluate("path => getComputedStyle(path).fill") != "rgb(0, 0, 0)"
        assert lane["width"] > 300 and tab.page.evaluate("document.documentElement.scrollWidth") <= 420
        assert (tab.problems, len(tab.requests)) == ([], 1)

"""mfud and the official SDK write the same run to one recording server, twice, and their requests are compared."""

import json
import os
import re
import subprocess
import sys
import uuid

import pytest

from support.daemon import Daemon
from support.process import eventually
from support.wandb_server import Fault, WandbServer

pytestmark = pytest.mark.slow

# The SDK is told what mfud should have found: 40% at each tenth step, in a run that is then resumed.
SDK = """
import sys, wandb
assert wandb.setup().settings.x_stats_coreweave_metadata_base_url == sys.argv[1]
for steps in ([10, 20], [30, 40]):
    run = wandb.init(project="p", id="sdk", resume="allow", group="g", job_type="mfud", tags=["mfud"], name="n",
                     notes="n", config={"world_size": 1})
    run.define_metric("mfud/step")
    run.define_metric("mfud/mfu", step_metric="mfud/step")
    for step in steps:
        run.log({"mfud/mfu": 0.4, "mfud/step": step})
    run.finish()
"""


class Side:
    """The requests of one of the two."""

    def __init__(self, requests, run):
        self.requests, self.run = requests, run

    def sent(self, operation):
        return [request for request in self.requests if request.operation == operation]

    def variables(self, operation):
        all_sent = [request.body["variables"] for request in self.sent(operation)]
        return [{key: value for key, value in sent.items() if value is not None} for sent in all_sent]

    @property
    def batches(self):
        return [request for request in self.sent("file_stream") if request.history]


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    with WandbServer() as server:
        env = server.env(tmp_path_factory.mktemp("wandb"))
        env |= {"WANDB_SILENT": "false", "WANDB_ENTITY": "lab"}
        server.fail("file_stream", Fault(429, {"Retry-After": "1"}))
        subprocess.run([sys.executable, "-c", SDK, server.url], env=os.environ | env, check=True, timeout=300)
        sdk = Side(list(server.requests), server.runs.popitem()[1])

        server.fail("file_stream", Fault(429, {"Retry-After": "1"}))
        for first in (0, 20):
            daemon = Daemon("--wandb-project", "p", env=env).start()
            try:
                rank = daemon.rank(group="g", first_step=first)
                rank.steady(range(first, first + 21))
                rank.bye()
                eventually(lambda n=first // 10 + 2: (r := server.run()) and r.exitcode == 0 and len(r.lines) == n)
            finally:
                daemon.close()
        return Side(server.requests[len(sdk.requests) :], server.run()), sdk


def test_both_make_the_same_calls_in_the_same_order(sides):
    needed = ["Viewer", "RunResumeStatus", "UpsertBucket", "file_stream"]
    ours, theirs = ([*dict.fromkeys(request.operation for request in side.requests)] for side in sides)
    assert ours == [operation for operation in theirs if operation in needed] == needed


@pytest.mark.parametrize("operation", ["Viewer", "RunResumeStatus", "UpsertBucket"])
def test_our_graphql_is_a_part_of_the_sdks(sides, operation):
    def parts(side):
        """Each declared variable, each argument, and each selected field with those that it lies in."""
        query = side.sent(operation)[0].body["query"]
        found = {re.sub(r"\s", "", pair) for pair in re.findall(r"\$?\w+: ?[$\[\w][\w!\]]*", query)}
        path, last = [], None
        for token in re.findall(r"\w+|[{}]", re.sub(r"\([^)]*\)", "", query)):
            if token == "{":
                path.append(last)
            elif token == "}":
                path.pop()
            else:
                found.add((*path, token))
            last = token
        return found

    ours, theirs = map(parts, sides)
    assert len(ours) > 3 and ours <= theirs


def test_paths_and_headers_agree(sides):
    def envelope(side, request):
        headers = request.headers
        version = uuid.UUID(headers["x-wandb-segment-id"]).version if "x-wandb-segment-id" in headers else None
        return request.path.replace(side.run.id, "ID"), headers["authorization"], headers["content-type"], version

    ours, theirs = ({envelope(side, r) for r in side.requests if r.operation != "PUT"} for side in sides)
    assert ours == theirs


def test_the_run_is_created_and_resumed_with_the_same_variables(sides):
    ours, theirs = (side.variables("UpsertBucket") for side in sides)
    # The SDK is set to tell nothing of the machine, so it names no host.
    assert ours[0].keys() - {"host"} == theirs[0].keys() - {"program", "repo", "commit"}
    for key in ("project", "entity", "groupName", "jobType", "tags"):
        assert ours[0][key] == theirs[0][key]
    for side in sides:
        assert [sent["id"] for sent in side.variables("UpsertBucket") if "id" in sent] == [f"STORAGE-{side.run.id}"]
        assert [sent["name"] for sent in side.variables("RunResumeStatus")] == [side.run.id] * 2
        assert side.run.config["world_size"] == 1


def test_the_axis_is_defined_alike(sides):
    def axes(side):
        defined = side.run.config["_wandb"]["m"]
        named = [{**each, "5": "5" in each and defined[each["5"] - 1]["1"], "6": set(each["6"])} for each in defined]
        return {each["1"]: each for each in named if each["1"] in ("mfud/step", "mfud/mfu")}

    ours, theirs = map(axes, sides)
    assert ours == theirs and ours["mfud/mfu"]["5"] == "mfud/step"


def test_rows_and_summaries_agree(sides):
    def essence(row):
        assert abs(row["_timestamp"] - sides[0].requests[0].time) < 1000 and 0 <= row["_runtime"] < 1000
        return row["_step"], row["mfud/step"], round(row["mfud/mfu"], 9), {key for key in row if key[0] == "_"}

    ours, theirs = ([essence(row) for row in [*side.run.rows, side.run.summary]] for side in sides)
    assert ours == theirs and len(ours) == 5
    for side in sides:
        assert all(
            request.history["offset"] == json.loads(request.history["content"][0])["_step"] for request in side.batches
        )
        assert {name for request in side.batches for name in request.body["files"]} == {
            "wandb-history.jsonl",
            "wandb-summary.json",
        }


@pytest.mark.heavy
def test_a_throttled_request_is_sent_again_unchanged_after_the_wait(sides):
    for side in sides:
        refused, again = side.sent("file_stream")[:2]
        assert refused.body == again.body and again.time - refused.time >= 1


def test_both_finish_alike(sides):
    for side in sides:
        endings = [request.body for request in side.sent("file_stream")[1:] if "complete" in request.body]
        assert [(body["complete"], body["exitcode"]) for body in endings] == [(True, 0)] * 2
        assert side.sent("file_stream")[-1].body is endings[-1]

"""A stand-in for a W&B server, on loopback. It records requests, keeps runs, and fails on demand.

    with WandbServer() as server:
        subprocess.run([sys.executable, "train.py"], env={**os.environ, **server.env(tmp_path)})
        rows = server.run().rows

The server is also the proxy that `env` names, and it forwards nothing: a request for any other host ends here, and
fails the test.
"""

import base64
import json
import threading
import time
import urllib.parse
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789abcdef" * 2 + "01234567"
ENTITY = "team"


@dataclass
class Request:
    time: float
    operation: str  # a GraphQL operation's name, `file_stream`, or else the method
    path: str
    headers: dict  # names in lower case
    body: dict

    @property
    def history(self):
        return self.body.get("files", {}).get("wandb-history.jsonl")


@dataclass
class Run:
    """History is addressed by line, as in W&B: a second write at an offset replaces the first."""

    id: str
    project: str
    entity: str
    fields: dict = field(default_factory=dict)  # the variables of UpsertBucket that were not null
    lines: dict = field(default_factory=dict)
    overwritten: list = field(default_factory=list)  # lines that were replaced by different ones
    summary: dict = field(default_factory=dict)
    exitcode: object = None  # None while it runs

    @property
    def rows(self):
        return [json.loads(self.lines[offset]) for offset in range(len(self.lines))]

    @property
    def config(self):
        return {key: item["value"] for key, item in json.loads(self.fields.get("config", "{}")).items()}


@dataclass
class Fault:
    """An answer with this status, or a dropped connection where there is none. `stored` first does what was asked."""

    status: object = None
    headers: dict = field(default_factory=dict)
    body: object = None
    stored: bool = False


class WandbServer:
    def __init__(self):
        self.requests = []
        self.runs = {}
        self.strays = []
        self.answering = threading.Event()  # clear it, and requests hang
        self.answering.set()
        self._faults = {}
        self._lock = threading.Lock()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.wandb = self
        self._http.handle_error = lambda *_: None  # clients that are killed reset their connections
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._http.shutdown()
        self._http.server_close()
        assert not self.strays, f"requests for other hosts: {self.strays}"

    def env(self, home):
        """The variables that keep mfud or the SDK to this server, and their files to the folder `home`."""
        proxies = {"http_proxy": self.url, "https_proxy": self.url, "all_proxy": self.url, "no_proxy": "127.0.0.1"}
        return {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": KEY,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.url,
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_META": "true",
            "WANDB_X_DISABLE_MACHINE_INFO": "true",
            "WANDB_CONSOLE": "off",
            "WANDB_SILENT": "true",
            "NETRC": f"{home}/netrc",
            **{f"WANDB{kind}_DIR": str(home) for kind in ("", "_CONFIG", "_CACHE", "_DATA")},
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
        }

    def fail(self, operation, *faults):
        """The next requests of an operation get these faults, one each."""
        with self._lock:
            self._faults.setdefault(operation, []).extend(faults)

    def sent(self, operation):
        return [request for request in self.requests if request.operation == operation]

    def run(self, **fields):
        """The one run with these fields, such as `jobType="mfud"`, or None where there is none."""
        found = [run for run in list(self.runs.values()) if fields.items() <= run.fields.items()]
        assert len(found) <= 1, found
        return found[0] if found else None

    def _answer(self, request):
        with self._lock:
            self.requests.append(request)
            faults = self._faults.get(request.operation)
            fault = faults.pop(0) if faults else None
        self.answering.wait()
        with self._lock:
            if fault is None:
                return self._serve(request)
            if fault.stored:
                self._serve(request)
            return fault.status, fault.headers, fault.body or {}

    def _serve(self, request):
        if request.operation == "PUT":
            return 200, {}, {}
        if request.headers.get("authorization") != "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode():
            return 401, {}, {"errors": [{"message": "user is not logged in"}]}
        if request.path == "/graphql":
            return 200, {}, {"data": self._graphql(request.operation, request.body.get("variables") or {})}
        run = self.runs.get(tuple(map(urllib.parse.unquote, request.path.split("/")[2:5])))
        if request.operation != "file_stream" or run is None:
            return 404, {}, {}
        _stream(run, request)
        return 200, {}, {"exitcode": None, "limits": {}}

    def _graphql(self, operation, variables):
        entity, project = variables.get("entity") or ENTITY, variables.get("project")
        key = (entity, project, variables.get("name"))
        owner = {"id": "P", "name": project, "entity": {"id": "E", "name": entity}}
        if operation == "RunResumeStatus":
            return {"model": {**owner, "bucket": _bucket(self.runs[key]) if key in self.runs else None}}
        if operation == "UpsertBucket":
            inserted = key not in self.runs
            run = self.runs.setdefault(key, Run(variables["name"], project, entity))
            run.fields.update({name: value for name, value in variables.items() if value is not None})
            run.exitcode = None
            return {"upsertBucket": {"bucket": {**_bucket(run), "project": owner}, "inserted": inserted}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        viewer = {"id": "U", "entity": ENTITY, "username": "user", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}


def _bucket(run):
    return {
        "id": f"STORAGE-{run.id}",
        "name": run.id,
        "displayName": run.fields.get("displayName"),
        "config": run.fields.get("config", "{}"),
        "summaryMetrics": json.dumps(run.summary),
        "historyLineCount": len(run.lines),
        "historyTail": json.dumps([run.lines[max(run.lines)]] if run.lines else []),
        "logLineCount": 0,
        "eventsLineCount": 0,
        "eventsTail": "[]",
        "tags": run.fields.get("tags", []),
        "wandbConfig": '{"t": 1}',
    }


def _stream(run, request):
    if history := request.history:
        for offset, line in enumerate(history["content"], history["offset"]):
            if run.lines.get(offset, line) != line:
                run.overwritten.append(run.lines[offset])
            run.lines[offset] = line
    if summary := request.body.get("files", {}).get("wandb-summary.json"):
        run.summary = json.loads(summary["content"][-1])
    if request.body.get("complete"):
        run.exitcode = request.body["exitcode"]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith("/"):
            self.server.wandb.strays.append(self.path)
            return self.send_error(403)
        body = json.loads(content) if self.command == "POST" and content.startswith(b"{") else {}
        operation = "file_stream" if self.path.endswith("/file_stream") else body.get("operationName", self.command)
        headers = {name.lower(): value for name, value in self.headers.items()}
        status, headers, reply = self.server.wandb._answer(Request(time.time(), operation, self.path, headers, body))
        if status is None:
            self.close_connection = True
            return
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        usual = {"Content-Type": "application/json", "Content-Length": len(reply), "X-Wandb-Server": "stand-in"}
        for name, value in {**usual, **headers}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_CONNECT = handle_any

    def log_message(self, *_):
        pass

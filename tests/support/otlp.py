"""OTLP receivers on loopback: real ones, and a recording one made of the official protobuf and gRPC packages."""

import contextlib
import gzip
import json
import socket
import ssl
import subprocess
import threading
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as service
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2_grpc import add_MetricsServiceServicer_to_server

from support.process import background, eventually, free_port
from support.tools import debian

GRPC_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}


def otel(endpoint, protocol, interval=100, **variables):
    """A daemon's variables. Keywords are the ends of names that begin with OTEL_EXPORTER_OTLP_."""
    named = {"endpoint": endpoint, "protocol": protocol, **variables}
    return {
        **{f"OTEL_EXPORTER_OTLP_{name.upper()}": value for name, value in named.items() if value is not None},
        "OTEL_METRIC_EXPORT_INTERVAL": interval,
        "KUBERNETES_SERVICE_HOST": "",
        **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1"),
    }


def attributes(holder):
    return {pair.key: pair.value.string_value for pair in holder.attributes}


@dataclass
class Export:
    request: service.ExportMetricsServiceRequest
    headers: dict
    path: str = ""

    @property
    def resource(self):
        return attributes(self.request.resource_metrics[0].resource)

    @property
    def metrics(self):
        return {metric.name: metric for metric in self.request.resource_metrics[0].scope_metrics[0].metrics}

    def points(self, name):
        metric = self.metrics.get(name)
        return list(getattr(metric, metric.WhichOneof("data")).data_points) if metric else []


class Receiver:
    """Records the exports that it accepts. Set `status` to refuse them, and clear `answering` to hang.

    `partial` has the fields of a partial success to answer with.
    """

    def __init__(self, protocol, certificates=None):
        self.protocol = protocol
        self.exports = []
        self.attempts = 0
        self.status = 200
        self.partial = None
        self.answering = threading.Event()
        self.answering.set()
        port = self._start_grpc(certificates) if protocol == "grpc" else self._start_http(certificates)
        self.url = f"{'https' if certificates else 'http'}://127.0.0.1:{port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._stop()

    def env(self, **variables):
        return otel(**{"endpoint": self.url, "protocol": self.protocol, **variables})

    def until(self, wanted=lambda export: True):
        """The first export from now on that is `wanted`."""
        start = len(self.exports)
        return eventually(lambda: next(filter(wanted, self.exports[start:]), None), what="an export")

    def _take(self, export):
        self.attempts += 1
        self.answering.wait()
        status = self.status
        if status == 200:
            self.exports.append(export)
        return status

    def Export(self, request, context):
        headers = dict(context.invocation_metadata())
        if (status := self._take(Export(request, headers))) != 200:
            context.abort(GRPC_CODES[status], f"refused {headers}")
        return self.response()

    def response(self):
        return service.ExportMetricsServiceResponse(partial_success=self.partial)

    def _start_grpc(self, certificates):
        server = grpc.server(ThreadPoolExecutor(32))
        add_MetricsServiceServicer_to_server(self, server)
        if certificates:
            key, chain, authority = [(certificates / name).read_bytes() for name in ("server.key", "server", "ca")]
            port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, chain)], authority, True))
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stop = lambda: server.stop(0).wait()
        return port

    def _start_http(self, certificates):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.take, server.response, server.handle_error = self._take, self.response, lambda *_: None
        if certificates:
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificates / "ca")
            tls.load_cert_chain(certificates / "server", certificates / "server.key")
            tls.verify_mode = ssl.CERT_REQUIRED
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers["content-length"]))
        body = gzip.decompress(body) if headers.get("content-encoding") == "gzip" else body
        status = self.server.take(Export(service.ExportMetricsServiceRequest.FromString(body), headers, self.path))
        reply = self.server.response().SerializeToString() if status == 200 else f"refused {headers}".encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


def make_certificates(folder):
    """Writes `ca`, and `server` and `client` that it has signed, each with its `.key`."""

    def make(name, *options):
        command = [debian("openssl", "openssl"), "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key", "-out", name]
        subprocess.run([*command, *options], cwd=folder, check=True, capture_output=True)

    make("ca")
    signed = ["-CA", "ca", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    make("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    make("client", *signed)
    return folder


class Stack:
    """VictoriaMetrics, which takes OTLP over HTTP, and rotel, which takes both transports and forwards to it."""

    def __init__(self):
        self.victoria, self.rotel_grpc, self.rotel_http = (f"127.0.0.1:{free_port()}" for _ in range(3))

    def latest(self, selector):
        """The labels and the last value of each series."""
        self._get("/internal/force_flush")
        lines = self._get("/api/v1/export?" + urllib.parse.urlencode({"match[]": selector})).splitlines()
        return [(series["metric"], series["values"][-1]) for series in map(json.loads, lines)]

    def _get(self, path):
        with urllib.request.urlopen(f"http://{self.victoria}{path}", timeout=30) as response:
            return response.read().decode()


@contextlib.contextmanager
def real_receivers(folder, *victoria_flags):
    stack = Stack()
    victoria = [
        debian("victoria-metrics", "victoria-metrics", suite="trixie"),
        f"-httpListenAddr={stack.victoria}",
        f"-storageDataPath={folder}/data",
        "-opentelemetry.usePrometheusNaming",
        "-memory.allowedBytes=128MiB",
        *victoria_flags,
    ]
    rotel = [distribution("rotel").locate_file("rotel/rotel-agent"), "start"]
    rotel += ["--otlp-grpc-endpoint", stack.rotel_grpc, "--otlp-http-endpoint", stack.rotel_http]
    rotel += ["--exporter", "otlp", "--otlp-exporter-protocol", "http"]
    rotel += ["--otlp-exporter-endpoint", f"http://{stack.victoria}/opentelemetry"]

    def listens(address):
        socket.create_connection(("127.0.0.1", int(address.split(":")[1]))).close()
        return True

    with background(victoria, folder / "victoria.log"), background(rotel, folder / "rotel.log"):
        eventually(lambda: listens(stack.victoria), 60, (folder / "victoria.log").read_text)
        eventually(
            lambda: listens(stack.rotel_grpc) and listens(stack.rotel_http), 60, (folder / "rotel.log").read_text
        )
        yield stack

"""The OTLP export of the real daemon, read back from real receivers and from a recording one."""

import json
import socket

import pytest
from pytest import approx

from support.hardware import Nvml
from support.otlp import Receiver, attributes, make_certificates, otel, real_receivers
from support.process import eventually, mfud

HTTP = "http/protobuf"
HOUR = 3_600_000
SECRET = "s3cr3t-token"


@pytest.fixture(params=[HTTP, "grpc"])
def receiver(request):
    with Receiver(request.param) as receiver:
        yield receiver


@pytest.fixture
def http():
    with Receiver(HTTP) as receiver:
        yield receiver


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with real_receivers(tmp_path_factory.mktemp("receivers")) as stack:
        yield stack


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("certificates"))


def train(daemon, **hello):
    rank = daemon.rank(**hello)
    rank.steady(range(11))
    daemon.until("mfud_step", 10, run=hello.get("run", "r"))
    return rank


@pytest.mark.parametrize("route", ["victoria", "rotel_http", "rotel_grpc"])
@pytest.mark.slow
def test_a_real_receiver_ends_up_with_the_names_and_values_of_the_scrape(serve, stack, route, tmp_path):
    endpoint = f"http://{getattr(stack, route)}" + ("/opentelemetry" if route == "victoria" else "")
    env = otel(endpoint, "grpc" if route == "rotel_grpc" else HTTP, HOUR, compression="gzip")
    env |= {"POD_NAME": route, "POD_NAMESPACE": "ml", **Nvml(tmp_path, gpus=1).env}
    daemon = serve("--sample-every", "100ms", "--watch-disk", tmp_path, env=env)
    rank = daemon.rank(run='naïve "run"\n\\', world_size=2)
    rank.steady(range(10))
    rank.report(10, 12.0, 80_000, paused={"eval": 2.0}, data_wait=0.5)
    rank.bye()
    daemon.until("mfud_device_ofu_ratio")
    scrape = daemon.until("mfud_rank_state", 1, state="finished")
    assert daemon.stop() == 0  # the one export of this daemon is its last

    def series(name, labels):
        return name, frozenset((key, value) for key, value in labels.items() if value)

    def stored():
        rows = stack.latest(f'{{k8s_pod_name="{route}",k8s_namespace_name="ml",host_name="{socket.gethostname()}"}}')
        added = ("__", "service_", "host_", "k8s_", "telemetry_", "scope")
        found = {
            series(labels["__name__"], {key: labels[key] for key in labels if not key.startswith(added)}): value
            for labels, value in rows
        }
        return len(found) >= len(scrape.samples) and found

    found = eventually(stored, what=lambda: daemon.log)
    expected = {series(sample.name, sample.labels): sample.value for sample in scrape.samples}
    assert found.keys() == expected.keys()
    moving = ("mfud_device_", "mfud_disk_free", "mfud_source_age")  # read again between the scrape and the export
    settled = {key: value for key, value in expected.items() if not key[0].startswith(moving)}
    assert {key: found[key] for key in settled} == approx(settled, rel=1e-9)
    assert [value for (name, _), value in found.items() if name == "mfud_mfu_ratio"] == [approx(0.4)]


def test_kinds_units_headers_and_the_resource(serve, receiver):
    env = receiver.env(headers=f"x-key={SECRET}, authorization=Bearer%20abc", compression="gzip")
    env |= {"OTEL_RESOURCE_ATTRIBUTES": "team=a%2Cb+c, host.name=h,service.name=lost", "OTEL_SERVICE_NAME": "watcher"}
    daemon = serve(env=env | {"POD_NAME": "p", "POD_NAMESPACE": "n", "NODE_NAME": "k"})
    train(daemon)
    export = receiver.until(lambda export: export.points("mfud_mfu_ratio"))

    assert (export.headers["x-key"], export.headers["authorization"]) == (SECRET, "Bearer abc")
    if receiver.protocol == HTTP:
        assert (export.path, export.headers["content-encoding"]) == ("/v1/metrics", "gzip")
    expected = {"service.name": "watcher", "team": "a,b+c", "host.name": "h"}
    assert export.resource["service.instance.id"] == f"n/p:{daemon.process.pid}"  # it was given no fixed port
    assert expected.items() <= export.resource.items()
    assert [export.resource[f"k8s.{part}.name"] for part in ("pod", "namespace", "node")] == ["p", "n", "k"]
    ratio, seconds = export.metrics["mfud_mfu_ratio"], export.metrics["mfud_time_seconds_total"]
    assert (ratio.unit, ratio.gauge.data_points[0].as_double) == ("1", approx(0.4))
    assert (seconds.unit, seconds.sum.is_monotonic, seconds.sum.aggregation_temporality) == ("s", True, 2)


def test_the_series_of_an_ended_run_disappear(serve, http):
    daemon = serve("--linger", "0s", env=http.env())
    rank = train(daemon)
    http.until(lambda export: export.points("mfud_mfu_ratio") and export.points("mfud_tokens_total"))
    rank.bye()
    export = http.until(lambda export: not export.points("mfud_mfu_ratio"))
    assert not any("run" in attributes(point) for name in export.metrics for point in export.points(name))
    assert export.resource["service.name"] == "mfud"


def fill(daemon, runs, ranks):
    """Runs whose ranks have 16 pauses each, under the longest names."""
    paused = {f"{number:p>256}": 1.0 for number in range(16)}
    for run in range(runs):
        for number in range(ranks):
            rank = daemon.rank(run=f"{run:r>256}", rank=number, world_size=ranks, warmup_steps=0, replies=False)
            rank.report(0, 0.0, 0)
            rank.report(1, 17.0, 8000, paused=paused)
            rank.socket.shutdown(socket.SHUT_WR)
            assert rank.reply() is None
            rank.close()


@pytest.mark.parametrize(
    ("protocol", "runs", "ranks"),
    [("grpc", 1, 512), *(pytest.param(*size, marks=pytest.mark.heavy) for size in [("grpc", 1, 1024), (HTTP, 64, 64)])],
)
def test_a_node_at_the_limits_arrives_whole_in_requests_that_a_receiver_takes(serve, protocol, runs, ranks):
    with Receiver(protocol) as receiver:
        daemon = serve("--linger", "1h", env=receiver.env(interval=2_000) | {"OTEL_METRIC_EXPORT_TIMEOUT": HOUR})
        receiver.status = 500  # exports are cheap to refuse while the node fills
        fill(daemon, runs, ranks)
        receiver.status = 200
        last = eventually(lambda: [e for e in receiver.exports if e.points("mfud_build_info")][1:], 300)[0]
        daemon.kill()
    exports = receiver.exports[: receiver.exports.index(last) + 1]
    points = [point for export in exports for point in export.points("mfud_time_seconds_total")]
    pauses = {tuple(sorted(attributes(point).items())) for point in points if len(attributes(point)["phase"]) == 256}
    assert len(pauses) == runs * ranks * 16
    assert len({point.start_time_unix_nano for point in points}) == 1
    assert not any(b"otel.metric.overflow" in export.request.SerializeToString() for export in exports)
    assert max(export.request.ByteSize() for export in exports) < 4 << 20


def test_deltas_add_up_to_the_counter_also_when_a_run_comes_back(serve, http):
    daemon = serve("--linger", "0s", env=http.env(metrics_temporality_preference="delta"))
    for _ in range(2):
        rank = train(daemon)
        http.until(lambda export: export.points("mfud_mfu_ratio"))
        rank.bye()
        http.until(lambda export: not export.points("mfud_tokens_total"))
    sums = [export.metrics["mfud_tokens_total"].sum for export in http.exports if export.points("mfud_tokens_total")]
    assert {each.aggregation_temporality for each in sums} == {1}
    assert sum(point.as_double for each in sums for point in each.data_points) == 2 * 80_000


@pytest.mark.parametrize("protocol", [HTTP, "grpc"])
def test_mutual_tls(serve, certificates, protocol):
    identity = {"client_certificate": certificates / "client", "client_key": certificates / "client.key"}
    with Receiver(protocol, certificates) as receiver:
        anonymous = serve(env=receiver.env(certificate=certificates / "ca"))
        distrustful = serve(env=receiver.env(**identity) | {"SSL_CERT_FILE": certificates / "client"})
        anonymous.until("mfud_sink_up", 0, sink="otlp")
        distrustful.until_logged("invalid peer certificate")
        assert not receiver.exports

        serve(env=receiver.env(certificate=certificates / "ca", **identity)).until("mfud_sink_up", 1, sink="otlp")
        by_system = serve(env=receiver.env(**identity) | {"SSL_CERT_FILE": certificates / "ca"})
        by_system.until("mfud_sink_up", 1, sink="otlp")


def test_a_refusal_is_said_once_and_counted_and_keeps_the_key_secret(serve, receiver, tmp_path):
    receiver.status = 401
    daemon = serve("--log-level", "debug", "--journal", tmp_path, env=receiver.env(headers=f"x-key={SECRET}"))
    train(daemon)
    eventually(lambda: daemon.scrape().get("mfud_export_failures_total", sink="otlp") >= 3)
    assert daemon.scrape().get("mfud_export_dropped_total", sink="otlp") > 0
    receiver.status = 200
    daemon.until_logged("takes metrics again")
    shown = [daemon.get(path) for path in ("/metrics", "/api/v1/runs", "/")]
    daemon.stop()
    assert daemon.log.count("cannot export") == daemon.log.count("check the key in OTEL_EXPORTER_OTLP_HEADERS") == 1
    journal = [file.read_text() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(SECRET in text for text in [daemon.log, *shown, *journal])


def test_rejected_points_are_a_failure_with_the_receivers_message(serve, receiver):
    receiver.partial = {"rejected_data_points": 1, "error_message": "too many series"}
    daemon = serve(env=receiver.env())
    daemon.until_logged("it rejected 1 of the points: too many series")
    scrape = daemon.until("mfud_sink_up", 0, sink="otlp")
    assert 0 < scrape.get("mfud_export_dropped_total", sink="otlp") <= len(receiver.exports)
    receiver.partial = {"error_message": "only a warning"}
    daemon.until("mfud_sink_up", 1, sink="otlp")


@pytest.mark.parametrize(("headers", "said"), [(None, ": refused {"), (f"x-key=Bearer%20{SECRET}", "is withheld")])
def test_the_message_of_a_400_is_logged_unless_it_repeats_a_key(serve, receiver, headers, said):
    receiver.status = 400
    daemon = serve(env=receiver.env(headers=headers))
    daemon.until_logged(said)
    assert SECRET not in daemon.log


def test_a_busy_receiver_is_tried_again_within_one_export(serve, receiver):
    receiver.status = 503
    serve(env=receiver.env(interval=HOUR)).stop()
    assert receiver.attempts > 1


def test_a_receiver_that_hangs_holds_up_neither_ingest_nor_scrapes_nor_the_end(serve, receiver):
    receiver.answering.clear()
    daemon = serve(env=receiver.env(timeout=HOUR) | {"OTEL_METRIC_EXPORT_TIMEOUT": HOUR})
    eventually(lambda: receiver.attempts)
    train(daemon)
    assert daemon.stop() == 0
    assert "the last export did not finish in time" in daemon.log


def test_a_request_times_out_and_the_next_export_goes_on(serve, receiver):
    receiver.answering.clear()
    daemon = serve(env=receiver.env(timeout=300))
    daemon.until("mfud_sink_up", 0, sink="otlp")
    receiver.answering.set()
    daemon.until("mfud_sink_up", 1, sink="otlp")


@pytest.mark.parametrize("protocol", [HTTP, "grpc"])
def test_a_receiver_that_is_down_is_named_with_the_cause(serve, protocol):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        daemon = serve(env=otel(url, protocol))
        daemon.until_logged("Connection refused")
    assert f"cannot export to {url}" in daemon.log


def test_the_endpoint_for_metrics_wins_and_is_taken_as_it_is(serve, http):
    serve(env=http.env(endpoint=f"{http.url}/all", metrics_endpoint=f"{http.url}/own/{SECRET}"))
    assert http.until().path == f"/own/{SECRET}"


def test_grpc_takes_an_endpoint_without_a_scheme(serve):
    with Receiver("grpc") as receiver:
        serve(env=receiver.env(endpoint=receiver.url.removeprefix("http://"), insecure="true"))
        assert receiver.until().points("mfud_build_info")


@pytest.mark.parametrize(
    "off", [{"OTEL_SDK_DISABLED": "TRUE"}, {"OTEL_METRICS_EXPORTER": "none"}, {"OTEL_EXPORTER_OTLP_ENDPOINT": ""}]
)
def test_it_can_be_switched_off(http, off):
    env = {name: str(value) for name, value in http.env().items()}
    assert json.loads(mfud("serve", "--check", "--json", env=env).stdout)["sinks"]["otlp"].startswith(http.url)
    assert json.loads(mfud("serve", "--check", "--json", env=env | off).stdout)["sinks"]["otlp"] is None


def test_a_disabled_sdk_sends_nothing(serve, http):
    daemon = serve(env=http.env() | {"OTEL_SDK_DISABLED": "true"})
    assert daemon.scrape().get("mfud_export_failures_total", sink="otlp") is None
    daemon.stop()
    assert http.attempts == 0


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"endpoint": "127.0.0.1:{port}"}, "OTEL_EXPORTER_OTLP_ENDPOINT: expected a URL"),
        ({"endpoint": f"http://user:{SECRET}@127.0.0.1:{{port}}"}, "must not hold a user or a password"),
        ({"headers": f"a=b,x-key: {SECRET}"}, "header 2 is not of the form name=value"),
        ({"certificate": __file__}, "OTEL_EXPORTER_OTLP_CERTIFICATE names is not PEM"),
        ({"client_key": SECRET}, "cannot read the file that OTEL_EXPORTER_OTLP_CLIENT_KEY names"),
    ],
)
def test_a_bad_variable_fails_the_check_and_costs_the_daemon_only_this_sink(serve, http, variables, message):
    variables = {name: value.replace("{port}", http.url.rpartition(":")[2]) for name, value in variables.items()}
    env = http.env(interval="100", **variables)
    checked = mfud("serve", "--check", env=env, check=False)
    daemon = serve(env=env)
    assert daemon.scrape().get("mfud_sink_up", sink="otlp") == 0
    assert checked.returncode == 2 and message in checked.stderr and message in daemon.log
    assert SECRET not in checked.stderr + daemon.log


def test_a_value_that_is_not_understood_gives_way_to_the_default_with_a_warning(serve, http):
    daemon = serve(env=http.env(protocol="http/json", compression="zstd", timeout="5s"))
    assert "content-encoding" not in http.until().headers
    assert daemon.log.count("is ignored: expected") == 3

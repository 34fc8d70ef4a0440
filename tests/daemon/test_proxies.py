"""Which requests go through a proxy. The proxy and the Hub are stand-ins on loopback, and nothing is forwarded."""

import contextlib
import http.server
import json
import os
import threading

import pytest

from support.process import mfud

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 100,
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body = json.dumps(CONFIG).encode()
        self.send_response(self.server.status)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def answering(status):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.requests, server.url = status, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def proxy(monkeypatch):
    """A proxy that refuses every request."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with answering(403) as server:
        yield server


def test_the_hub_is_asked_through_the_proxy_unless_no_proxy_names_its_host(proxy, tmp_path):
    with answering(200) as hub:
        env = {"HTTP_PROXY": proxy.url, "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
        refused = mfud("flops", "org/model", "--seq-len", 8, env=env, check=False)
        assert refused.returncode == 2
        assert "HTTP_PROXY" in refused.stderr and "NO_PROXY" in refused.stderr
        assert (proxy.requests, hub.requests) == ([f"{hub.url}/org/model/resolve/main/config.json"], [])

        mfud("flops", "org/model", "--seq-len", 8, env={**env, "NO_PROXY": "localhost,127.0.0.1"})
        assert (len(proxy.requests), hub.requests) == (1, ["/org/model/resolve/main/config.json"])


def test_a_daemon_is_asked_directly_and_needs_no_root_certificates(proxy, serve, tmp_path):
    daemon = serve()
    daemon.rank(run="a b&c").steady([0, 1, 10])
    daemon.until("mfud_mfu_ratio")
    env = {"ALL_PROXY": proxy.url, "HTTP_PROXY": proxy.url, "MFUD_LISTEN": daemon.address}
    env |= {"SSL_CERT_FILE": os.devnull, "SSL_CERT_DIR": str(tmp_path)}
    assert "a b&c" in mfud("status", env=env).stdout
    assert daemon.address in mfud("doctor", "--socket", daemon.socket, env=env, check=False).stdout
    assert proxy.requests == []

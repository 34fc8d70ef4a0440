"""Where MODEL may come from: files as people have them, folders, adapters, and a Hub on loopback."""

import http.server
import json
import os
import threading
import time
from pathlib import Path

import pytest
from oracle.records import DATA, exact_counts, flags, flops, read_json

from support.process import free_port, mfud

RECORDS = {record["name"]: record for record in read_json(DATA / "expected.json")}
LLAMA, LORA = RECORDS["llama-3.1-8b"], RECORDS["llama-3.1-8b-lora-qv"]
CONFIG = read_json(DATA / LLAMA["config"])
ADAPTER = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "rank_pattern": {}, "modules_to_save": None, **LORA["lora"]}


def assert_counts(model, record, **options):
    expected, ours = exact_counts(record, flops(model, *flags({**record, "lora": None}), **options))
    assert ours == expected


def error(model, **options):
    done = mfud("flops", model, "--seq-len", 8, check=False, **options)
    assert done.returncode == 2, done
    return done.stderr


def save(folder, name, value):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(value))
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_folder_in_any_encoding_with_bare_infinity(encoding, tmp_path):
    extras = {"time_step_limit": [0, float("inf")], "hidden_size": 4096.0, "_name_or_path": "C:\\Zoë"}
    text = json.dumps({**CONFIG, **extras}, indent=2, ensure_ascii=False)
    mark = "\ufeff" if encoding.startswith("utf-16") else ""
    (tmp_path / "config.json").write_text(mark + text.replace("\n", "\r\n"), encoding=encoding)
    assert_counts(tmp_path, LLAMA)


def test_a_config_copied_from_a_web_page():
    assert_counts("/dev/stdin", LLAMA, input=json.dumps(CONFIG, indent="\N{NO-BREAK SPACE}", ensure_ascii=False))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\r\n", "it is empty"),
        ('{\r\n  "a": NaN, // the width\r\n}', "JSON has no comments"),
        ("```json\n{}\n```", "Markdown fence"),
        ("{\N{LEFT DOUBLE QUOTATION MARK}a\N{RIGHT DOUBLE QUOTATION MARK}: 1}", "straight double quotes"),
        ("{'a': 1}", "straight double quotes"),
        ('{"a": True}', "not Python's words"),
        ('{"a": 1,}', "trailing comma"),
        ("<!doctype html>", "web page"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_keeps_a_config_from_being_json_is_named(text, words):
    assert words in error("/dev/stdin", input=text)


def test_a_config_can_be_piped():
    assert_counts("/dev/stdin", LLAMA, input=json.dumps(CONFIG))


def test_a_live_config_without_architectures_has_its_pretraining_head(tmp_path):
    for name in ("llama-3.1-8b", "bert-base", "esm2-650m", "t5-small", "vit-base"):
        config = {**read_json(DATA / RECORDS[name]["config"]), "architectures": None}
        path = save(tmp_path, "config.json", config)
        expected, ours = exact_counts(RECORDS[name], flops(path, *flags(RECORDS[name])))
        assert ours == expected


def test_a_multimodal_config_from_before_text_config(tmp_path):
    record = RECORDS["qwen2.5-7b"]
    flat = {**read_json(DATA / record["config"]), "model_type": "qwen2_5_vl", "vision_config": {"depth": 32}}
    assert_counts(save(tmp_path, "config.json", flat), record)


def test_what_is_not_a_config_is_called_so(tmp_path):
    assert "has no config.json" in error(tmp_path)
    assert "not a file" in error(tmp_path / "config.json")
    contents = [(b"", "not JSON"), (b"[" * 9999, "not JSON"), (b"[1]", "JSON object"), (b"{}", "`model_type`")]
    for content, words in [*contents, (b"\0" * 5_000_000, "over 4 MiB")]:
        (tmp_path / "config.json").write_bytes(content)
        assert words in error(tmp_path)


def test_an_adapter_finds_its_base(tmp_path):
    base = save(tmp_path / "base", "config.json", CONFIG)
    for name in (str(base), "llama-3.1-8b"):
        adapter = save(tmp_path / "adapter", "adapter_config.json", {**ADAPTER, "base_model_name_or_path": name})
        assert_counts(adapter, LORA)
    assert "base_model_name_or_path" in error(save(tmp_path / "adapter", "adapter_config.json", ADAPTER))
    assert_counts(save(base, "adapter_config.json", ADAPTER), LORA)


def test_the_daemon_keeps_the_adapter_of_its_model(serve, tmp_path):
    daemon = serve("--model", save(save(tmp_path, "config.json", CONFIG), "adapter_config.json", ADAPTER))
    rank = daemon.rank(flops_per_token=None, seq_len=LORA["seq_len"])
    rank.steady(range(11), tokens_per_step=LORA["batch"] * LORA["seq_len"])
    mfu = daemon.until("mfud_mfu_full_attention_ratio").get("mfud_mfu_full_attention_ratio")
    assert mfu == pytest.approx(sum(LORA["train"].values()) / 1e15, rel=1e-12)


@pytest.mark.parametrize(
    ("settings", "trainable"),
    [
        ({"target_modules": r".*\.[0-3]\.self_attn\.q_proj"}, 4 * 16 * 8192),
        ({"target_modules": ["q_proj"], "layers_to_transform": [5, 6]}, 2 * 16 * 8192),
        ({"target_modules": ["q_proj", "v_proj"], "exclude_modules": ["v_proj"]}, 32 * 16 * 8192),
        ({"target_modules": ["q_proj"], "rank_pattern": {"0.self_attn.q_proj": 48}}, 34 * 16 * 8192),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, 32 * 16 * 8192 + 4096 * 128256),
    ],
)
def test_adapter_settings_select_their_modules(settings, trainable, tmp_path):
    folder = save(save(tmp_path, "config.json", CONFIG), "adapter_config.json", {**ADAPTER, **settings})
    assert flops(folder, "--seq-len", 8)["trainable_parameters"] == trainable


@pytest.mark.parametrize(
    ("settings", "rank_sum"),
    [
        (
            {"target_modules": r".*(language|text|model).*(self_attn|attention|mlp).*\.(q_proj|qkv_proj|query)"},
            1024 * 16,
        ),
        ({"target_modules": r".*\.[0-9]*7\.self_attn\.q_proj", "rank_pattern": {r"layers\.1\d\..*": 32}}, 103 * 16),
        ({"target_modules": [f"model.layers.{n}.self_attn.q_proj" for n in range(4096)]}, 1024 * 16),
        ({"target_modules": ["q_proj"], "rank_pattern": {f"{n}.self_attn.q_proj": 2 for n in range(24, 9000)}}, 2384),
    ],
)
def test_long_lists_and_usual_patterns_fit_the_deepest_model(settings, rank_sum, tmp_path):
    save(tmp_path, "config.json", {**CONFIG, "num_hidden_layers": 1024})
    folder = save(tmp_path, "adapter_config.json", {**ADAPTER, **settings})
    assert flops(folder, "--seq-len", 8)["trainable_parameters"] == rank_sum * 8192


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"peft_type": "IA3"}, {"r": 0}, {"target_modules": "("}])
def test_adapters_that_cannot_be_counted_are_refused_by_name(settings, tmp_path):
    folder = save(save(tmp_path, "config.json", CONFIG), "adapter_config.json", {**ADAPTER, **settings})
    assert f"`lora.{next(iter(settings))}`" in error(folder)


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers the file requests of the Hub's API. As a mirror, it names the commit only in answer to HEAD."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        if self.path.startswith("/org/silent/"):
            self.server.done.wait(60)
            return b""
        if self.server.refusals:
            status, headers = self.server.refusals.pop(0)
            self.send_response(status)
            for header in {**headers, "Content-Length": "0"}.items():
                self.send_header(*header)
            self.end_headers()
            return b""
        value = self.server.files.get(self.path)
        if value is None or ("/gated/" in self.path and self.headers["Authorization"] != "Bearer hf_test"):
            self.send_error(404 if value is None else 401)
            return b""
        body = b"" if isinstance(value, str) else json.dumps(value).encode()
        self.send_response(200 if body else 307)
        if not body:
            self.send_header("Location", value)
        is_model = self.path.startswith("/org/") and "/renamed/" not in self.path
        if is_model and (self.command == "HEAD" or not self.server.is_mirror):
            self.send_header("ETag", f'"{len(body):040x}"')
            self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.refusals, server.done = [], [], threading.Event()
        server.is_mirror, server.commit = False, "c" * 40
        server.files = {
            "/org/llama/resolve/main/config.json": {**CONFIG, "auto_map": {"AutoConfig": "remote.Config"}},
            "/org/gated/resolve/main/config.json": CONFIG,
            "/org/old/resolve/v1/config.json": CONFIG,
            "/org/old/resolve/refs%2Fpr%2F1/config.json": CONFIG,
            "/org/renamed/resolve/main/config.json": "/org/llama/resolve/main/config.json",
            "/org/stored/resolve/main/config.json": f"http://localhost:{server.server_port}/store/1",
            "/store/1": CONFIG,
            "/org/tuned/resolve/main/adapter_config.json": {**ADAPTER, "base_model_name_or_path": "org/llama"},
        }
        for name in list(os.environ):
            if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}/", "HF_HOME": str(tmp_path / "home")}
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


def test_a_hub_id_fetches_its_config_once_and_nothing_else(hub):
    assert "HF_HUB_OFFLINE" in error("org/llama", env={**hub.env, "HF_HUB_OFFLINE": "1"})
    assert hub.requests == []
    assert_counts("org/llama", LLAMA, env=hub.env)
    assert set(hub.requests) == {("/org/llama/resolve/main/config.json", None)}
    hub.requests.clear()
    assert_counts("org/llama", LLAMA, env={**hub.env, "HF_HUB_OFFLINE": "1"})
    assert hub.requests == []


def test_revisions_adapters_and_the_cache_folder(hub, tmp_path):
    assert_counts("org/old@v1", LLAMA, env={**hub.env, "HF_HUB_CACHE": str(tmp_path / "cache")})
    assert (tmp_path / "cache/models--org--old/refs/v1").exists()
    assert_counts("org/old@refs/pr/1", LLAMA, env=hub.env)
    assert_counts("org/tuned", LORA, env=hub.env)


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("model", ["org/llama", "org/renamed", "org/stored"])
@pytest.mark.slow
def test_the_official_client_finds_what_was_fetched_from_the_hub_or_a_mirror(hub, model, is_mirror, tmp_path):
    from huggingface_hub import hf_hub_download, scan_cache_dir

    hub.is_mirror, cache = is_mirror, tmp_path / "home/hub"
    assert_counts(model, LLAMA, env={**hub.env, "HF_TOKEN": "hf_test"})
    assert all(token is None for path, token in hub.requests if path.startswith("/store/"))
    path = hf_hub_download(model, "config.json", cache_dir=cache, local_files_only=True)
    assert read_json(Path(path)).items() >= CONFIG.items()
    found = scan_cache_dir(cache)
    assert [list(repo.refs) for repo in found.repos] == [["main"]] and not found.warnings


def test_a_download_leaves_the_cached_revision_of_a_model_where_it_is(hub, tmp_path):
    reference = tmp_path / "home/hub/models--org--llama/refs/main"
    reference.parent.mkdir(parents=True)
    reference.write_text("a" * 40)
    assert_counts("org/llama", LLAMA, env=hub.env)
    assert reference.read_text() == "a" * 40


def test_a_gated_model_takes_the_token_and_never_shows_it(hub, tmp_path):
    message = error("org/gated", env={**hub.env, "HF_TOKEN": "hf_wrong"})
    assert "HF_TOKEN" in message and "hf_wrong" not in message
    (tmp_path / "home").mkdir(exist_ok=True)
    (tmp_path / "home/token").write_text("hf_test\n")
    assert_counts("org/gated", LLAMA, env=hub.env)


def test_a_hub_that_fails_is_explained(hub):
    assert "no such model" in error("org/absent", env=hub.env)
    assert "did not answer" in error("org/silent", env={**hub.env, "HF_HUB_DOWNLOAD_TIMEOUT": "1"})
    assert "cannot reach" in error("org/llama", env={**hub.env, "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})


def test_a_busy_or_failing_hub_is_asked_again_when_it_says(hub):
    hub.refusals = [(503, {}), (429, {"Retry-After": "2"})]
    began = time.monotonic()
    assert_counts("org/llama", LLAMA, env=hub.env)
    assert len(hub.requests) == 3 and time.monotonic() - began > 2


@pytest.mark.parametrize("headers", [{"Retry-After": "200"}, {"RateLimit": '"resolvers";r=0;t=200'}])
def test_a_wait_beyond_the_timeout_is_not_begun(hub, headers):
    hub.refusals = [(429, headers)]
    message = error("org/llama", env=hub.env)
    assert all(words in message for words in ("429", "HF_HUB_DOWNLOAD_TIMEOUT", "201 s")) and len(hub.requests) == 1


@pytest.mark.parametrize(
    ("status", "headers", "is_gated"),
    [(403, {"X-Error-Code": "GatedRepo"}, True), (401, {}, False), (403, {}, False), (407, {}, False)],
)
def test_a_proxys_refusal_is_told_from_the_hubs(hub, status, headers, is_gated):
    hub.refusals = [(status, headers)]
    message = error("org/llama", env={**hub.env, "HTTP_PROXY": hub.env["HF_ENDPOINT"]})
    assert ("gated" in message, "HTTP_PROXY" in message, len(hub.requests)) == (is_gated, not is_gated, 1)


def test_a_cache_that_cannot_be_written_is_done_without(hub, tmp_path):
    (tmp_path / "home").touch()  # permissions would not stop root
    assert_counts("org/llama", LLAMA, env=hub.env)
    assert_counts("org/tuned", LORA, env=hub.env)


@pytest.mark.parametrize("home", ["~/hf", "$HOME/hf", "${HOME}/hf"])
def test_the_home_of_the_cache_and_the_token_is_expanded(hub, home, tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text("hf_test")
    assert_counts("org/gated", LLAMA, env={**hub.env, "HOME": str(tmp_path), "HF_HOME": home}, cwd=tmp_path)
    assert (tmp_path / "hf/hub/models--org--gated/refs/main").exists()


def test_answers_that_are_no_config_of_a_hub_stay_out_of_the_cache(hub, tmp_path):
    hub.files["/org/huge/resolve/main/config.json"] = {"padding": "x" * (4 << 20)}
    hub.files["/org/round/resolve/main/config.json"] = "/org/round/resolve/main/config.json"
    assert "over 4 MiB" in error("org/huge", env=hub.env)
    assert "too many redirects" in error("org/round", env=hub.env)
    hub.commit = "../../elsewhere"
    assert "names no commit" in error("org/llama", env=hub.env)
    assert not (tmp_path / "home").exists()


def test_paths_and_the_names_that_ranks_send_never_reach_the_hub(hub, serve, tmp_path):
    (tmp_path / "out").mkdir()
    for path in ("out/checkpoint-1", "model.json", "./llama", "../a/b"):
        assert "not a file" in error(path, env=hub.env, cwd=tmp_path)
    daemon = serve(env=hub.env)
    daemon.rank(flops_per_token=None, model="org/llama", seq_len=8).steady(range(11))
    daemon.until("mfud_mfu_unavailable", 1, reason="unknown_model")
    assert hub.requests == []

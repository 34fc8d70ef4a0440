"""The config file, the layers over it, `--check`, and reloading, through the real binary."""

import json
import re
import shutil
import stat
import subprocess

import pytest
from pytest import approx

from support.process import BINARY, ROOT, eventually, mfud

SAMPLE = (
    '# Für den Knoten\nlinger = "90s"\npeak_tflops = 1_000.5\n\n[[peaks]]\nname = "X"\npeak_tflops = { bf16 = 8 }\n'
)
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 1000}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "vocab_size": 1000,
}


@pytest.fixture
def config(tmp_path):
    return tmp_path / "mfud.toml"


def check(config, content, *flags, **options):
    config.write_bytes(content if isinstance(content, bytes) else content.encode())
    return mfud("serve", "--check", "--config", config, *flags, **options)


def settings(done):
    return {each["key"]: (*each["values"], each["from"]) for each in json.loads(done.stdout)["settings"]}


def replace(path, text):
    """As an editor saves."""
    draft = path.with_name(f".{path.name}.swp")
    draft.write_text(text)
    draft.replace(path)


def publish(folder, version, files):
    """As the kubelet updates a ConfigMap: a new folder, a swap of the link `..data`, and the old folder removed."""
    (folder / version).mkdir()
    for name, text in files.items():
        (folder / version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    old = (folder / "..data").resolve()
    (folder / "..data_tmp").symlink_to(version)
    (folder / "..data_tmp").replace(folder / "..data")
    if old.name != "..data":
        shutil.rmtree(old)


def until_peak(daemon, tflops):
    daemon.until("mfud_rank_peak_flops_per_second", tflops * 1e12)


def modelless_rank(daemon):
    rank = daemon.rank(flops_per_token=None, seq_len=128)
    rank.steady(range(11))
    daemon.until("mfud_step", 10)
    return rank


def test_flags_win_over_variables_which_win_over_the_file(config):
    text = 'linger = "1s"\nstall-after = "1s"\ndrain = "1s"\nwatch_disk = ["/a", "/b"]\nmodel = ""\n'
    env = {"MFUD_LINGER": "2s", "MFUD_STALL_AFTER": "2s", "MFUD_DRAIN": ""}
    assert settings(check(config, text, "--json", "--linger", "3s", env=env)) == {
        "linger": ("3s", "--linger"),
        "stall_after": ("2s", "MFUD_STALL_AFTER"),
        "drain": ("1s", "line 3"),
        "watch_disk": ("/a", "/b", "line 4"),
    }


def test_check_says_what_it_found_and_starts_nothing(config, tmp_path):
    done = check(config, SAMPLE, "--socket", tmp_path / "s", "--journal", tmp_path / "j", env={"MFUD_LINGR": "1s"})
    assert "linger = 90s  (line 2)" in done.stdout and done.stdout.endswith("The settings are valid.\n")
    assert "MFUD_LINGR is ignored; did you mean MFUD_LINGER?" in done.stdout
    assert list(tmp_path.iterdir()) == [config]


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + SAMPLE).encode("utf-16-be"),
        SAMPLE.replace("\n", "\r\n").encode("cp1252"),
        SAMPLE.replace("\n", "\r").encode(),
        SAMPLE.replace(" = ", "\u00a0=\t").rstrip().encode(),
    ],
    ids=["bom", "utf-16", "utf-16-be", "windows-1252", "cr", "odd spaces"],
)
def test_a_file_reads_the_same_however_it_was_saved(config, content):
    done = check(config, content, "--json")
    assert settings(done) == {"linger": ("90s", "line 2"), "peak_tflops": ("1000.5", "line 3")}
    assert json.loads(done.stdout)["peaks"][0]["peak_tflops"] == {"bf16": 8}


@pytest.mark.parametrize("mode", ["0o640", "640", '"0640"'])
def test_the_sockets_mode_is_octal_however_it_is_written(serve, config, mode):
    config.write_text(f"socket_mode = {mode}")
    assert stat.S_IMODE(serve(env={"MFUD_CONFIG": config}).socket.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('\nstal_after = "1s"', "line 2: unknown key `stal_after`; did you mean `stall_after`?"),
        ('MFUD_LINGER = "1s"', "did you mean `linger`?"),
        ('[wandb]\nproject = "p"', "not in a section such as `[wandb]`; did you mean `wandb_project`?"),
        ('[[peak]]\nname = "X"', "did you mean `peaks`?"),
        ('wandb_api_key = "hunter2"', "set the variable WANDB_API_KEY instead"),
        ('wandb_api_key = "hunter2', "line 1: "),
        ('otlp_headers = "key=hunter2"', "OTEL_* variables"),
        ('\n\nlinger = "soon"', "line 3: invalid value 'soon' for `linger`"),
        ("linger = 90", "time unit needed"),
        ("linger = 90s", "needs quotes"),
        ("socket_mode = 0660", "needs quotes"),
        ("socket_mode = 0o7777", "permissions in octal"),
        ("linger = “90s”", "use straight quotes"),
        ('linger = ["1s", "2s"]', "`linger` takes one value"),
        ('stall_after = "1s"\nstall-after = "2s"', "`stall_after` is set twice"),
        ("peak_tflops = nan", "a positive number"),
        ('journal = "Größe"'.encode("cp1252"), "save the file as UTF-8"),
        ('[[peaks]]\nname = "X"\nlinger = "1s"', "must stand above the first [[peaks]]"),
        ('[[peaks]]\nname = "X"\npeak_tflops = { bf16 = -1 }', "`peaks`"),
        ('model = "lama-3.1-8b"', "did you mean `llama-3.1-8b`?"),
        ('wandb_project = "team/p"', "none of /"),
        pytest.param("a = " + "[" * 100_000, "line 1: ", id="deep"),
        pytest.param("#" * (2 << 20), "at most 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(config, content, message):
    done = check(config, content, check=False)
    assert done.returncode == 2 and message in done.stderr and "hunter2" not in done.stderr


def test_a_bad_variable_and_a_missing_file_are_named(config):
    assert "MFUD_LINGER: invalid value" in check(config, "", env={"MFUD_LINGER": "x"}, check=False).stderr
    assert f"config file {config}x: No such file" in mfud("serve", "--config", f"{config}x", check=False).stderr


def test_the_examples_of_the_docs_are_valid(config):
    examples = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL)
    assert examples
    for example in examples:
        assert settings(check(config, example, "--json", env={"WANDB_MODE": "disabled"}))


def test_an_edit_changes_the_figures_of_a_run_that_goes_on(serve, config):
    config.write_text("peak_tflops = 1000")
    daemon = serve("--config", config)
    rank = daemon.rank(device=None)
    rank.steady(range(11))
    assert daemon.until("mfud_step", 10).get("mfud_mfu_ratio") == approx(0.4)
    for save, tflops in [(config.write_text, 100), (lambda text: replace(config, text), 200), (config.write_text, 800)]:
        save(f"peak_tflops = {tflops}")
        until_peak(daemon, tflops)
    rank.steady(range(11, 21))
    assert daemon.until("mfud_step", 20).get("mfud_mfu_ratio") == approx(0.5)
    assert daemon.log.count("reloaded: `peak_tflops`") == 3 and "WARN" not in daemon.log


def test_a_configmap_is_followed_through_its_swaps(serve, tmp_path):
    def files(tflops, model):
        peaks = f'[[peaks]]\nname = "X"\npeak_tflops = {{ bf16 = {tflops} }}'
        return {"mfud.toml": f'model = "{tmp_path}/model.json"\n{peaks}', "model.json": json.dumps(model)}

    publish(tmp_path, "..1", files(100, GPT2))
    daemon = serve("--config", tmp_path / "mfud.toml")
    daemon.rank(flops_per_token=None, seq_len=128, device={"name": "X"}).steady(range(11))
    until_peak(daemon, 100)
    for version, tflops, model in [("..2", 200, LLAMA), ("..3", 300, GPT2)]:
        publish(tmp_path, version, files(tflops, model))
        until_peak(daemon, tflops)
        daemon.until("mfud_run_info", model_type=model["model_type"])


def test_an_invalid_edit_keeps_all_of_the_old_settings_and_says_why(serve, config, tmp_path):
    config.write_text('peak_tflops = 100\nmodel = "llama-3.1-8b"')
    daemon = serve("--config", config)
    daemon.rank(device=None).steady(range(11))
    for edit, reason in [
        ('peak_tflops = 200\nlingr = "1s"', "did you mean `linger`?"),
        ('peak_tflops = 200\n[[peaks]]\nname = ""', "`peaks`"),
        (None, "No such file"),
        (f'peak_tflops = 200\nmodel = "{tmp_path}/new.json"', "new.json is not there"),
    ]:
        replace(config, edit) if edit else config.unlink()
        daemon.until_logged(reason)
        scrape = daemon.until("mfud_source_up", 0, source="config")
        assert scrape.get("mfud_rank_peak_flops_per_second") == 100e12
    replace(tmp_path / "new.json", json.dumps(GPT2))
    until_peak(daemon, 200)
    daemon.until("mfud_source_up", 1, source="config")
    assert daemon.log.count("keeping the old settings") == 4


def test_an_edit_that_cannot_take_effect_says_so(serve, config):
    config.write_text('sample_every = "2s"')
    daemon = serve("--config", config, "--linger", "5s", env={"MFUD_STALL_AFTER": "5m"})
    text = 'sample_every = "3s"\nlinger = "1s"\nstall_after = "1s"\nexpect_mfu = "40%"\n'
    replace(config, text + '[[peaks]]\nname = "X"\npeak_tflops = { bf16 = 1 }\nofu_clock_mhz = 1800')
    for line in [
        "reloaded: `expect_mfu`, `peaks`\n",
        "`sample_every` needs a restart",
        "`ofu_clock_mhz` needs a restart",
        "`linger` has no effect: --linger wins",
        "`stall_after` has no effect: MFUD_STALL_AFTER wins",
    ]:
        daemon.until_logged(line)


def test_a_commands_own_defaults_are_not_taken_for_edits(config, tmp_path):
    config.write_text("peak_tflops = 100")
    log = tmp_path / "log"
    command = [BINARY, "run", "--config", config, "--listen", "127.0.0.1:0", "--", "cat"]
    with log.open("w") as output, subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stderr=output):
        eventually(lambda: "/metrics" in log.read_text(), what=log.read_text)
        replace(config, 'peak_tflops = 200\ndrain = "1ms"')
        eventually(lambda: "`drain` needs a restart" in log.read_text(), what=log.read_text)
    assert log.read_text().count("the edit of") == 1


@pytest.mark.parametrize("spec", ["out/1/config.json", "out/1"])
def test_the_model_may_appear_after_the_daemon_starts(serve, tmp_path, spec):
    daemon = serve("--model", tmp_path / spec)
    rank = modelless_rank(daemon)
    assert daemon.scrape().get("mfud_mfu_unavailable", reason="no_model") == 1 and "not there yet" in daemon.log
    (tmp_path / "out/1").mkdir(parents=True)
    (tmp_path / "out/1/config.json").write_text(json.dumps(LLAMA))
    daemon.until("mfud_run_info", model_type="llama")
    rank.steady(range(11, 21))
    assert daemon.until("mfud_step", 20).get("mfud_mfu_ratio") > 0


def test_a_model_file_that_breaks_or_goes_leaves_the_model_in_force(serve, tmp_path):
    model = tmp_path / "model.json"
    model.write_text(json.dumps(GPT2))
    daemon = serve("--model", model)
    modelless_rank(daemon)
    for text, reason in [('{"model_type": ', "is not JSON"), ('{"model_type": "nonesuch"}', "nonesuch")]:
        replace(model, text)
        daemon.until_logged(reason)
    model.unlink()
    daemon.until_logged("the settings are valid again")
    assert daemon.scrape().get("mfud_run_info", model_type="gpt2") == 1
    replace(model, json.dumps(LLAMA))
    daemon.until("mfud_run_info", model_type="llama")


def test_a_flag_that_only_describes_a_log_is_not_ignored_silently(serve):
    serve("--flops-per-token", "1e9").until_logged("--flops-per-token describes the log of --follow")

"""The embedded client, and the start-up file that loads it."""

import os
import subprocess
import sys
import threading

import pytest

from mfud import inject
from mfud.inject import sitecustomize
from support.process import BINARY, ROOT, eventually, mfud

LOOP = """
import torch
model = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    model(torch.zeros(2, 6, dtype=torch.long)).sum().backward()
    optimizer.step()
"""


@pytest.fixture
def client(tmp_path):
    mfud("install-client", tmp_path / "client")
    return tmp_path / "client"


def python(code, *path, **env):
    env = {**os.environ, "PYTHONPATH": ":".join(map(str, path)), **env}
    return subprocess.run([sys.executable, "-B", "-c", code], env=env, capture_output=True, text=True, check=True)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_embedded_client_is_the_source_tree_without_bytecode(client):
    source = {
        f"mfud/{name}": text for name, text in contents(ROOT / "python/mfud").items() if "__pycache__" not in name
    }
    assert contents(client) == {**source, "sitecustomize.py": source["mfud/inject/sitecustomize.py"]}


def test_every_user_can_read_it_whatever_the_umask(tmp_path):
    subprocess.run([BINARY, "install-client", "a/b"], cwd=tmp_path, umask=0o077, check=True)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o755), (False, 0o644)}


def test_a_reader_never_sees_half_a_file_while_an_older_client_is_replaced(client):
    file, older = client / "mfud/_tracker.py", b"# an older version\n"
    current, untouched = file.read_bytes(), (client / "mfud/_link.py").stat().st_ino
    seen, done = set(), threading.Event()

    def read():
        while not done.wait(0.0002):
            seen.add(file.read_bytes())

    reader = threading.Thread(target=read)
    reader.start()
    for _ in range(5):
        (client / "older").write_bytes(older)
        (client / "older").replace(file)
        with file.open("rb") as opened_before:
            mfud("install-client", client)
            assert (opened_before.read(), file.read_bytes()) == (older, current)
    done.set()
    reader.join()
    assert seen <= {older, current}
    assert (client / "mfud/_link.py").stat().st_ino == untouched


def test_someone_elses_start_up_file_is_not_overwritten(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = 1\n")
    done = mfud("install-client", tmp_path, check=False)
    assert done.returncode == 2
    assert "not mfud's" in done.stderr
    assert contents(tmp_path) == {"sitecustomize.py": b"mine = 1\n"}


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    assert f"into {tmp_path}/file/client" in mfud("install-client", tmp_path / "file/client", check=False).stderr


@pytest.mark.torch
def test_a_sidecars_folder_on_the_path_instruments_an_unchanged_script(serve, tmp_path):
    daemon = serve("--install-client", tmp_path / "shared")
    assert (tmp_path / "shared/sitecustomize.py").stat().st_ctime_ns <= daemon.socket.stat().st_ctime_ns
    looked_first = "import importlib.util; assert importlib.util.find_spec('torch').loader.get_filename('torch')"
    own_loader = "assert type(torch.__loader__).__name__ == type(torch.__spec__.loader).__name__ == 'SourceFileLoader'"
    done = python(looked_first + LOOP + own_loader, tmp_path / "shared", MFUD_SOCKET=str(daemon.socket), MFUD_RUN="pod")
    assert "mfud" not in done.stderr
    run = eventually(lambda: (run := daemon.runs().get("pod")) and run["ended"] and run)
    assert (run["step"], run["total"]["tokens"]) == (5, 5 * 12)


def test_a_process_that_imports_no_framework_loads_nothing_and_says_nothing(client):
    done = python("import sys; print([name for name in sys.modules if name.startswith('mfud')])", client)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_hidden_start_up_files_run_once_even_behind_two_copies(client, tmp_path):
    mfud("install-client", tmp_path / "second")
    (tmp_path / "sitecustomize.py").write_text("print('mine ran'); mine = 1\n")
    done = python("import sitecustomize; print(sitecustomize.mine)", client, tmp_path / "second", client, tmp_path)
    assert (done.stdout, done.stderr) == ("mine ran\n1\n", "")


def test_mfud_run_keeps_the_users_path_and_adds_no_empty_entry(tmp_path):
    for given, rest in (("", []), ("/a:/b", ["/a", "/b"])):
        command = ["run", "--listen", "127.0.0.1:0", "--", "printenv", "PYTHONPATH"]
        assert mfud(*command, env={"PYTHONPATH": given}, cwd=tmp_path).stdout.strip().split(":")[1:] == rest


def test_a_torch_that_mfud_cannot_work_with_still_imports(client, tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '1.13'\n")
    done = python("import torch; print(torch.__version__)", client, tmp_path)
    assert done.stdout == "1.13\n"
    assert "PyTorch 2.3 or newer" in done.stderr
    assert python("import torch", client, tmp_path, MFUD_DISABLE="1").stderr == ""


def test_the_start_up_file_watches_the_module_of_each_framework():
    assert sorted(sitecustomize._WATCHED) == sorted(framework.module for framework in inject.FRAMEWORKS)


def test_a_missing_framework_fails_to_import_as_usual(client):
    code = "import sys; sys.path[:] = sys.path[:2]\ntry: import torch\nexcept ModuleNotFoundError as e: print(e.name)"
    assert python(code, client).stdout == "torch\n"


def test_a_trainer_on_a_torch_that_is_too_old_still_trains(client, tmp_path):
    """PyTorch 2.1 and 2.2 have `torch.compiler`, without `is_compiling`."""
    (tmp_path / "torch.py").write_text("compiler = object()\n")
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").write_text("import torch\n")
    (tmp_path / "transformers/trainer.py").write_text("class CallbackHandler:\n def on_train_begin(self): print('on')")
    done = python("import transformers.trainer as t; t.CallbackHandler().on_train_begin()", client, tmp_path)
    assert done.stdout == "on\n"
    assert done.stderr.count("mfud:") == done.stderr.count("PyTorch 2.3 or newer") == 1


# cloudpickle and dill copy a method of a script's own class as its code, its closure and its globals.
COPY_BY_VALUE = """
import pickle, types, torch
class Own(torch.nn.Linear): pass
model, batch = Own(4, 4), torch.ones(2, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(batch).sum().backward()
optimizer.step()
assert "__call__" not in vars(Own)
Own(4, 4).compile()  # only the class of a module that is compiled in place gets a wrapper
method = vars(Own)["__call__"]
assert all(name.startswith("__") for name in method.__globals__)
held = pickle.dumps([cell.cell_contents for cell in method.__closure__])
Own.__call__ = types.FunctionType(method.__code__, {}, closure=tuple(map(types.CellType, pickle.loads(held))))
print(b"mfud" in held, torch.equal(model(batch), model.forward(batch)))
"""
AN_OPTIMIZER_PER_SAMPLE = """
import gc, torch
searches = []
gc.get_objects = lambda: searches.append(1) or []
for _ in range(100):
    noise = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([noise], lr=0.1)
    noise.sum().backward()
    optimizer.step()
print(len(searches))
"""


@pytest.mark.torch
def test_the_class_of_a_watched_model_can_be_pickled_by_value(client, daemon):
    assert python(COPY_BY_VALUE, client, MFUD_SOCKET=str(daemon.socket)).stdout == "False True\n"


@pytest.mark.torch
def test_an_optimizer_per_sample_does_not_cost_a_search_of_the_heap_each(client, daemon):
    assert int(python(AN_OPTIMIZER_PER_SAMPLE, client, MFUD_SOCKET=str(daemon.socket)).stdout) <= 32

"""The image, built and run by buildah, which needs root.

No base image is pulled. This machine's glibc stands in for Debian's, and the release's binary for the build stage.
"""

import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest
import yaml

from support.daemon import BASE_HELLO, Scrape
from support.hardware import Nvml
from support.process import BINARY, ROOT, background, eventually, free_port

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3000)]
CERTIFICATES = "etc/ssl/certs/ca-certificates.crt"
TRAINER = """
import os, socket, sys
os.setgid(1000), os.setuid(1000)
open(sys.argv[1] + "/client/sitecustomize.py").read()
link = socket.socket(socket.AF_UNIX)
link.connect(sys.argv[1] + "/mfud.sock")
link.sendall(sys.stdin.buffer.read())
"""


def place(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


class Buildah:
    def __init__(self, folder):
        self.folder = folder
        self.command = ["buildah", "--root", folder / "store", "--runroot", folder / "run", "--storage-driver", "vfs"]

    def __call__(self, *args):
        return subprocess.run([*self.command, *args], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def build(self, name, recipe, context, *flags):
        self("bud", "--isolation=chroot", "--pull-never", "-t", f"localhost/{name}", "-f", recipe, *flags, context)

    def pack(self, name, context):
        """An image of nothing but the build context `context`."""
        (self.folder / "Copy").write_text("FROM scratch\nCOPY . /\n")
        self.build(name, self.folder / "Copy", context)

    def container(self, image):
        return self("from", "--pull-never", f"localhost/{image}")

    def files(self, container):
        root = Path(self("mount", container))
        return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def buildah(release):
    """With the image `mfud` built."""
    assert os.geteuid() == 0, "The image tests need root, for buildah's chroot."
    if not shutil.which("buildah"):
        assert shutil.which("apt-get"), "The image tests need `buildah`: put it on PATH."
        subprocess.run(["apt-get", "-qq", "update"], check=False)
        install = ["apt-get", "-qq", "install", "--yes", "--no-install-recommends", "buildah"]
        subprocess.run(install, env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"}, check=True)
    with tempfile.TemporaryDirectory(prefix="mfud-image-") as scratch:
        tool = Buildah(Path(scratch))
        base, built = tool.folder / "base", tool.folder / "built"
        libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", release.binary], text=True))
        assert all(re.match(r"lib(c|m|dl|pthread)\.|ld-linux", Path(path).name) for path in libraries), libraries
        for library in libraries:
            place(library, base / library[1:])
        tool.pack("base", base)
        place(release.binary, built / "mfud")
        place(f"/{CERTIFICATES}", built / CERTIFICATES)
        flags = ["--build-arg=BASE=localhost/base", f"--build-context=build={built}"]
        tool.build("mfud", ROOT / "deploy/Dockerfile", ROOT, *flags)
        yield tool


def daemon_process(path):
    """The pid and uid of the process that listens on a socket."""
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(str(path))
        return struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[:2]


def test_the_sidecar_runs_as_its_manifest_says(buildah, tmp_path):
    pod = yaml.safe_load((ROOT / "deploy/kubernetes/sidecar/parts/pod/pod.yaml").read_text())
    (sidecar,) = pod["spec"]["initContainers"]
    config = json.loads(buildah("inspect", "--type=image", "localhost/mfud"))["OCIv1"]["config"]
    assert f"MFUD_LISTEN=0.0.0.0:{sidecar['ports'][0]['containerPort']}" in config["Env"]
    container = buildah.container("mfud")
    files = buildah.files(container)
    assert CERTIFICATES in files

    driver, address = tmp_path / "driver", f"127.0.0.1:{free_port()}"
    driver.mkdir()
    Nvml(driver)

    def scrape():
        with urllib.request.urlopen(f"http://{address}/metrics", timeout=30) as response:
            return Scrape(response.read().decode())

    with tempfile.TemporaryDirectory(prefix="mfud-volume-") as volume:
        os.chmod(volume, 0o777)  # as an emptyDir is
        flags = f"""--isolation=chroot -v {volume}:/run/mfud -v {driver}:/usr/local/nvidia/lib64:ro
            --env MFUD_LISTEN={address} --env NVML_DOUBLE_STATE=/usr/local/nvidia/lib64/nvml-state"""
        command = [*buildah.command, "run", *flags.split(), container, "--", *config["Entrypoint"], *sidecar["args"]]
        log = tmp_path / "log"
        with background(command, log, stdin=subprocess.DEVNULL) as process:
            eventually(lambda: scrape().get("mfud_device_up") == 1, 60, log.read_text)
            pid, uid = daemon_process(f"{volume}/mfud.sock")
            try:
                assert uid == sidecar["securityContext"]["runAsUser"] != 0
                steps = [{"type": "step", "step": step, "t": step, "tokens": 8000 * step} for step in range(11)]
                lines = "".join(json.dumps(line) + "\n" for line in [BASE_HELLO, *steps, {"type": "bye"}])
                subprocess.run([sys.executable, "-c", TRAINER, volume], input=lines, text=True, check=True)
                eventually(
                    lambda: "finished" in urllib.request.urlopen(f"http://{address}/api/v1/runs").read().decode()
                )
            finally:
                os.kill(pid, signal.SIGTERM)
            eventually(lambda: "last scrape" in log.read_text(), what=log.read_text)
            last = scrape()
            assert process.wait(15) == 0, "that scrape ends the wait"

    assert last.get("mfud_rank_state", state="finished") == 1
    assert last.get("mfud_mfu_ratio") == pytest.approx(0.4)
    assert buildah.files(container) - {"etc/hosts", "etc/hostname", "etc/resolv.conf"} == files, "the root is read-only"


def test_the_build_context_has_every_source_and_nothing_else(buildah):
    buildah.pack("context", ROOT)
    context = buildah.files(buildah.container("context"))
    compiled = [Path(name) for name in BINARY.with_suffix(".d").read_text().split()[1:]]
    sources = {str(path.resolve().relative_to(ROOT)) for path in compiled if path.is_file() and "out" not in path.parts}
    assert {"src/main.rs", "Cargo.toml", "Cargo.lock"} | sources <= context
    assert not [name for name in context if name.startswith((".", "target/", "tests/"))]


def test_the_neuron_tools_are_added_from_a_training_image(buildah, tmp_path):
    for tool in ("neuron-monitor", "neuron-ls", "neuron-profile"):
        place("/bin/true", tmp_path / "opt/aws/neuron/bin" / tool)
    buildah.pack("trainer", tmp_path)
    flags = ["--build-arg=TRAINER=localhost/trainer", "--build-arg=MFUD=localhost/mfud"]
    buildah.build("mfud-neuron", ROOT / "deploy/Dockerfile.neuron", ROOT, *flags)
    container = buildah.container("mfud-neuron")
    assert "GNU coreutils" in buildah("run", "--isolation=chroot", container, "--", "neuron-monitor", "--version")
    assert buildah("run", "--isolation=chroot", container, "--", "mfud", "--version").startswith("mfud")
    assert "opt/aws/neuron/bin/neuron-profile" not in buildah.files(container)

"""A real kube-apiserver on loopback. It has no controllers and no kubelet, so no pod is run."""

import contextlib
import json
import os
import secrets
import subprocess

from support.cluster_tools import conda
from support.process import background, eventually, free_port

CRDS = os.environ.get("MFUD_TEST_CRDS")


def programs():
    packages = ["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd"]
    return conda("kubernetes", ["kube-apiserver", "kubectl", "etcd"], packages)


def helm_program():
    return conda("helm", ["helm"], ["kubernetes-helm"])["helm"]


@contextlib.contextmanager
def api_server(folder):
    """Gives a function that runs kubectl. It makes the namespace `restricted`, and folder/kubeconfig."""
    found, token = programs(), secrets.token_hex()
    clients, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "certs/apiserver.crt"}
    access = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **access}))
    etcd = f"""--data-dir etcd --unsafe-no-fsync --listen-client-urls {clients} --advertise-client-urls {clients}
        --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"""
    server = f"""--etcd-servers {clients} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port}
        --endpoint-reconciler-type none --cert-dir certs --token-auth-file tokens --authorization-mode RBAC
        --service-account-issuer https://127.0.0.1:{port} --service-account-key-file key
        --service-account-signing-key-file key --service-cluster-ip-range 10.0.0.0/24
        --disable-admission-plugins ServiceAccount --allow-privileged
        --feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true"""

    def run(*args, **options):
        command = [found["kubectl"], "--kubeconfig", "kubeconfig", "--cache-dir", "cache", *args]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)

    with (
        background([found["etcd"], *etcd.split()], folder / "etcd.log", cwd=folder),
        background([found["kube-apiserver"], *server.split()], folder / "server.log", cwd=folder),
    ):
        eventually(lambda: "default" in run("get", "namespaces").stdout, 240, (folder / "server.log").read_text)
        run("create", "namespace", "restricted", check=True)
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        run("label", "namespace", "restricted", *levels, check=True)
        if CRDS:
            run("apply", "--server-side", "-f", os.path.abspath(CRDS), check=True)
            run("wait", "--for=condition=Established", "crd", "--all", "--timeout=120s", check=True)
        yield run

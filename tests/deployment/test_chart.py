"""The chart, installed by Helm into a real kube-apiserver, and what that server then makes of pods.

No controller runs, so each kind of workload is a pod with the labels that its controller gives it.
"""

import json
import subprocess

import pytest
import yaml

from support import kubernetes
from support.process import ROOT, eventually
from support.rules import rule_groups

pytestmark = pytest.mark.heavy

CHART = ROOT / "deploy/helm/mfud"
SETTINGS = [
    "image=registry.example/mfud:1",
    "injection.neuronImage=registry.example/mfud-neuron:1",
    "injection.nvidiaNri=true",
    "monitoring.teamLabel=example.com/team",
    "monitoring.grafanaUrl=https://grafana.example/",
    "monitoring.runbookUrl=https://wiki.example/mfud",
    "dashboards.price=2.5",
]
JOB = {"batch.kubernetes.io/job-name": "llama-workers-0"}
CLIENT = "/run/mfud/client"


def helm(*args, check=True):
    done = subprocess.run([kubernetes.helm_program(), *args], capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def open_crd(kind):
    """Takes any content. It stands in for the Prometheus operator's."""
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    spec = {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return {**head, "metadata": {"name": f"{plural}.{spec['group']}"}, "spec": {**spec, "versions": [version]}}


def pod(labels=None, limits=None, trainer=None, **spec):
    built = yaml.safe_load((ROOT / "deploy/kubernetes/examples/workloads/job/job.yaml").read_text())["spec"]["template"]
    del built["spec"]["containers"][0]["env"]
    built["spec"]["containers"][0].update(resources={"limits": limits or {"nvidia.com/gpu": 8}}, **(trainer or {}))
    built["spec"].update(spec)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "lone", "labels": labels}, **built}


def admitted(kubectl, manifest, namespace="restricted"):
    done = kubectl("create", "--dry-run=server", "-n", namespace, "-o=json", "-f", "-", input=json.dumps(manifest))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def sidecar(found):
    return next((it for it in found["spec"].get("initContainers", []) if it.get("restartPolicy") == "Always"), None)


def variables(container):
    return [(variable["name"], variable.get("value")) for variable in container.get("env", [])]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with kubernetes.api_server(folder) as run:
        if not kubernetes.CRDS:
            run("create", "-f", "-", input=yaml.safe_dump_all(map(open_crd, ["PodMonitor", "PrometheusRule"])))
            run("wait", "--for=condition=Established", "crd", "--all", "--timeout=120s", check=True)
        helm("install", "mfud", CHART, "--kubeconfig", folder / "kubeconfig", "--set", ",".join(SETTINGS))
        run("create", "namespace", "open", check=True)
        run("label", "namespace", "restricted", "open", "mfud=enabled", check=True)
        for namespace in ("restricted", "open"):
            eventually(lambda namespace=namespace: sidecar(admitted(run, pod(), namespace)), 60)
        yield run


def test_lint_passes_and_what_is_missing_is_named():
    helm("lint", "--strict", CHART, "--set", SETTINGS[0])
    assert "--set image=" in helm("template", CHART, check=False).stderr
    assert "no MutatingAdmissionPolicy" in helm("template", CHART, "--set", SETTINGS[0], check=False).stderr
    assert "Admission" not in helm("template", CHART, "--set", "injection.enabled=false").stdout


@pytest.mark.parametrize(
    ("labels", "run"),
    [
        ({"batch.kubernetes.io/job-name": "llama"}, "llama"),
        ({**JOB, "jobset.sigs.k8s.io/jobset-name": "llama"}, "llama"),
        ({"training.kubeflow.org/job-name": "llama"}, "llama"),
        ({"ray.io/cluster": "llama"}, "llama"),
        ({"leaderworkerset.sigs.k8s.io/name": "llama", "leaderworkerset.sigs.k8s.io/group-index": "2"}, "llama-2"),
        ({"volcano.sh/job-name": "llama"}, "llama"),
        (None, "lone"),
    ],
)
def test_each_kind_gets_the_sidecar_the_client_and_its_name_and_stays_restricted(kubectl, labels, run):
    found = admitted(kubectl, pod(labels))
    (trainer,) = found["spec"]["containers"]
    assert variables(trainer) == [("MFUD_RUN", run), ("PYTHONPATH", CLIENT)]
    assert trainer["volumeMounts"] == sidecar(found)["volumeMounts"] == [{"name": "mfud", "mountPath": "/run/mfud"}]
    assert sidecar(found)["image"] == "registry.example/mfud:1"
    assert sidecar(found)["resources"]["limits"] == {"cpu": "100m", "memory": "256Mi"}
    assert ("NVIDIA_VISIBLE_DEVICES", "all") in variables(sidecar(found))
    assert found["metadata"]["labels"] == {**(labels or {}), "mfud-sidecar": "enabled"}
    assert found["metadata"]["annotations"] == {"nvidia.cdi.k8s.io/container.mfud": "management.nvidia.com/gpu=all"}


def test_a_pod_keeps_what_it_has(kubectl):
    own = [{"name": "MFUD_RUN", "value": "mine"}, {"name": "PYTHONPATH", "value": "/src"}]
    manifest = pod(trainer={"env": own}, initContainers=[{"name": "fetch", "image": "x"}], volumes=[{"name": "data"}])
    manifest["spec"]["containers"].insert(0, {"name": "proxy", "image": "x"})
    spec = admitted(kubectl, manifest, "open")["spec"]
    proxy, trainer = spec["containers"]
    assert not {"env", "volumeMounts"} & proxy.keys()
    assert trainer["env"] == [*own, {"name": "PYTHONPATH", "value": f"{CLIENT}:$(PYTHONPATH)"}]
    assert [it["name"] for it in spec["initContainers"] + spec["volumes"]] == ["fetch", "mfud", "data", "mfud"]


def test_a_stateful_sets_pods_are_one_run(kubectl):
    manifest = pod()
    manifest["metadata"]["ownerReferences"] = [
        {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "a", "uid": "1"}
    ]
    assert ("MFUD_RUN", "a") in variables(admitted(kubectl, manifest)["spec"]["containers"][0])


@pytest.mark.parametrize(("skip", "left"), [("pythonpath", "MFUD_RUN"), ("run", "PYTHONPATH")])
def test_a_label_leaves_one_variable_alone(kubectl, skip, left):
    assert [*dict(variables(admitted(kubectl, pod({"mfud-skip": skip}))["spec"]["containers"][0]))] == [left]


@pytest.mark.parametrize(
    ("manifest", "namespace"),
    [
        (pod(), "default"),
        (pod({"mfud-skip": "all"}), "open"),
        (pod(limits={"cpu": 1}), "open"),
        (pod(limits={"nvidia.com/gpu": 0}), "open"),
        (pod(hostNetwork=True), "open"),
        (pod(volumes=[{"name": "mfud"}]), "open"),
        (pod(trainer={"name": "mfud"}), "open"),
        (pod(trainer={"ports": [{"containerPort": 9638}]}), "open"),
        (pod(trainer={"volumeMounts": [{"name": "a", "mountPath": "/run/mfud"}]}, volumes=[{"name": "a"}]), "open"),
        (pod(resources={"limits": {"memory": "64Mi"}}), "open"),
    ],
)
def test_other_pods_are_admitted_as_they_are(kubectl, manifest, namespace):
    found = admitted(kubectl, manifest, namespace)
    assert sidecar(found) is None and variables(found["spec"]["containers"][0]) == []


@pytest.mark.parametrize(("namespace", "image"), [("open", "mfud-neuron"), ("restricted", "mfud")])
def test_the_privileged_sidecar_goes_only_where_it_is_allowed(kubectl, namespace, image):
    found = sidecar(admitted(kubectl, pod(limits={"aws.amazon.com/neuron": 16}), namespace))
    assert found["image"] == f"registry.example/{image}:1"
    assert found["securityContext"].get("privileged", False) == (namespace == "open")


def test_a_resource_claim_counts_as_an_accelerator(kubectl):
    manifest = pod(resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}])
    manifest["spec"]["containers"][0]["resources"] = {"claims": [{"name": "gpu"}]}
    assert sidecar(admitted(kubectl, manifest))


def test_rules_monitor_and_dashboards_are_those_of_the_repository(kubectl):
    def get(*what):
        return json.loads(kubectl("get", *what, "-o=json", check=True).stdout)

    groups = get("prometheusrule", "mfud")["spec"]["groups"]
    for notes in (rule["annotations"] for group in groups for rule in group["rules"] if "alert" in rule):
        assert notes.pop("runbook_url") == "https://wiki.example/mfud#" + notes["runbook"].partition("#")[2]
        assert notes.pop("dashboard_url", None) == (
            ("dashboard" in notes and "https://grafana.example" + notes["dashboard"]) or None
        )
    assert groups == rule_groups()
    assert "__meta_kubernetes_pod_label_example_com_team" in json.dumps(get("podmonitor", "mfud"))
    maps = get("configmaps", "-l", "grafana_dashboard=1")["items"]
    found = {name: json.loads(text) for item in maps for name, text in item["data"].items()}
    for path in (ROOT / "dashboards/json").iterdir():
        assert found[f"mfud-{path.name}"]["panels"] == json.loads(path.read_text())["panels"]

"""The manifests, built by Kustomize and judged by a real kube-apiserver. No pod is run.

The CRDs of JobSet, Kubeflow and the Prometheus operator are not ours to ship. Their resources are checked against
those in the folder that MFUD_TEST_CRDS names, if any; their pod templates are always checked as Pods.
"""

import json
import os
import subprocess
import sys

import pytest
import yaml

from support import kubernetes
from support.kubernetes import CRDS
from support.process import ROOT
from support.rules import rule_groups

pytestmark = pytest.mark.slow

KUBERNETES = ROOT / "deploy/kubernetes"
RUN_LABELS = {
    "job": "batch.kubernetes.io/job-name",
    "jobset": "jobset.sigs.k8s.io/jobset-name",
    "pytorchjob": "training.kubeflow.org/job-name",
    "trainingruntime": "jobset.sigs.k8s.io/jobset-name",
}


@pytest.fixture(scope="module")
def programs():
    return kubernetes.programs()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with kubernetes.api_server(tmp_path_factory.mktemp("kubernetes")) as run:
        yield run


@pytest.fixture
def objections(kubectl):
    """What the server holds against these resources. Pod Security only warns of a Job, so warnings count."""

    def ask(resources, namespace="default"):
        flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "-n", namespace]
        done = kubectl("create", *flags, "-f", "-", input=yaml.safe_dump_all(resources))
        assert (done.returncode == 0) == (done.stderr == ""), done
        return done.stderr

    return ask


@pytest.fixture
def kustomize(programs, tmp_path):
    """Builds a folder; or the given workloads, with the component in that folder."""

    def build(folder, *workloads):
        if workloads:
            (tmp_path / "workloads.yaml").write_text(yaml.safe_dump_all(workloads))
            parts = {"resources": ["workloads.yaml"], "components": [os.path.relpath(folder, tmp_path)]}
            (tmp_path / "kustomization.yaml").write_text(json.dumps(parts))
        output = subprocess.check_output([programs["kubectl"], "kustomize", tmp_path if workloads else folder])
        return list(yaml.safe_load_all(output))

    return build


def workload(kind):
    return yaml.safe_load((KUBERNETES / f"examples/workloads/{kind}/{kind}.yaml").read_text())


def templates(value):
    """The pod templates anywhere in a resource."""
    if isinstance(value, dict) and "containers" in value.get("spec", {}):
        return [value]
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [template for child in children for template in templates(child)]


def as_pod(template):
    metadata = {"name": "trainer", **template["metadata"]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def test_generated_manifests_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "deploy/generate.py", tmp_path], check=True)
    written = list(tmp_path.rglob("*.yaml"))
    assert len(written) == 2
    for path in written:
        assert path.read_text() == (KUBERNETES / path.relative_to(tmp_path)).read_text(), "run deploy/generate.py"
    assert (
        yaml.safe_load((KUBERNETES / "monitoring/prometheusrule.yaml").read_text())["spec"]["groups"] == rule_groups()
    )


@pytest.mark.heavy
@pytest.mark.parametrize("vendor", ["nvidia", "neuron"])
@pytest.mark.parametrize("kind", RUN_LABELS)
def test_an_example_is_accepted_and_wired(kustomize, objections, kind, vendor):
    (built,) = kustomize(KUBERNETES / f"examples/{kind}-{vendor}")
    pods = [as_pod(template) for template in templates(built)]
    assert len(pods) == (2 if kind == "pytorchjob" else 1)
    assert objections([*pods, built] if CRDS or kind == "job" else pods) == ""

    monitor = yaml.safe_load((KUBERNETES / "monitoring/podmonitor.yaml").read_text())["spec"]
    for pod in pods:
        (sidecar,), (trainer,) = pod["spec"]["initContainers"], pod["spec"]["containers"]
        assert sidecar["restartPolicy"] == "Always"
        assert sidecar["image"].startswith("registry.example/mfud")
        assert not {"startupProbe", "readinessProbe", "lifecycle"} & sidecar.keys()
        assert sidecar["resources"]["requests"] == sidecar["resources"]["limits"]
        assert ({"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in sidecar["env"]) == (vendor == "nvidia")
        assert all({"name": "mfud", "mountPath": "/run/mfud"} in part["volumeMounts"] for part in (sidecar, trainer))
        source = {"fieldRef": {"fieldPath": f"metadata.labels['{RUN_LABELS[kind]}']"}}
        assert {"name": "MFUD_RUN", "valueFrom": source} in trainer["env"]
        assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert monitor["podMetricsEndpoints"][0]["port"] == sidecar["ports"][0]["name"]


@pytest.mark.heavy
@pytest.mark.parametrize(("sidecar", "passes"), [("basic", True), ("nvidia", True), ("neuron", False)])
def test_pod_security_restricted(kustomize, objections, sidecar, passes):
    (job,) = kustomize(KUBERNETES / "sidecar" / sidecar, workload("job"))
    for checked in (job, as_pod(job["spec"]["template"])):
        found = objections([checked], "restricted")
        assert found == "" if passes else 'container "mfud" must not set securityContext.privileged' in found


@pytest.mark.heavy
def test_validation_is_strict(kustomize, objections):
    (job,) = kustomize(KUBERNETES / "sidecar/basic", workload("job"))
    job["spec"]["template"]["spec"]["initContainers"][0]["restartPolcy"] = "Always"
    assert "restartPolcy" in objections([job])


@pytest.mark.heavy
def test_the_monitoring_resources_build(kustomize, objections):
    resources = kustomize(KUBERNETES / "monitoring")
    assert [resource["kind"] for resource in resources] == ["PodMonitor", "PrometheusRule"]
    assert resources[1]["spec"]["groups"] == rule_groups()
    assert not CRDS or objections(resources) == ""


@pytest.mark.heavy
@pytest.mark.parametrize("kind", RUN_LABELS)
def test_the_component_keeps_what_a_workload_has(kustomize, kind):
    own = workload(kind)
    for template in templates(own):
        template["metadata"] = {"labels": {"team": "a"}}
        template["spec"].update(initContainers=[{"name": "fetch", "image": "x"}], volumes=[{"name": "data"}])
        template["spec"]["containers"][0]["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    for template in templates(kustomize(KUBERNETES / "sidecar/basic", own)):
        spec = template["spec"]
        assert template["metadata"]["labels"] == {"team": "a", "mfud-sidecar": "enabled"}
        assert [container["name"] for container in spec["initContainers"]] == ["fetch", "mfud"]
        assert [volume["name"] for volume in spec["volumes"]] == ["data", "mfud"]
        assert [mount["name"] for mount in spec["containers"][0]["volumeMounts"]] == ["data", "mfud"]
        assert [variable["name"] for variable in spec["containers"][0]["env"]] == ["PYTHONPATH", "MFUD_RUN"]


@pytest.mark.heavy
def test_a_label_leaves_a_workload_or_a_role_alone(kustomize):
    job, elastic = workload("job"), workload("pytorchjob")
    job["metadata"]["labels"] = {"mfud-skip": "all"}
    elastic["metadata"]["labels"] = {"mfud-skip": "master"}
    del elastic["spec"]["pytorchReplicaSpecs"]["Master"]
    built = {resource["kind"]: resource for resource in kustomize(KUBERNETES / "sidecar/basic", job, elastic)}
    assert built["Job"] == job
    ((role, replicas),) = built["PyTorchJob"]["spec"]["pytorchReplicaSpecs"].items()
    assert (role, replicas["template"]["spec"]["initContainers"][0]["name"]) == ("Worker", "mfud")


def manifest(api, kind, spec, **labels):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": "llama", "labels": labels}, "spec": spec}


def pod_template():
    return workload("job")["spec"]["template"]


@pytest.mark.heavy
def test_the_component_reaches_other_kinds(kustomize, objections):
    def groups():
        return {"workerGroupSpecs": [{"template": pod_template()}]}

    roles = {"leaderTemplate": pod_template(), "workerTemplate": pod_template()}
    kinds = [
        manifest("batch.volcano.sh/v1alpha1", "Job", {"tasks": [{"template": pod_template()}]}),
        manifest("ray.io/v1", "RayJob", {"rayClusterSpec": groups()}),
        manifest("ray.io/v1", "RayCluster", groups()),
        manifest("kubeflow.org/v2beta1", "MPIJob", {"mpiReplicaSpecs": {"Worker": {"template": pod_template()}}}),
        manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", {"leaderWorkerTemplate": roles}, mfud="leader"),
        manifest("apps/v1", "StatefulSet", {"template": pod_template()}, mfud="enabled"),
        manifest("v1", "Pod", pod_template()["spec"], mfud="enabled"),
    ]
    pods = [as_pod(template) for template in templates(kustomize(KUBERNETES / "sidecar/nvidia", *kinds))]
    assert [pod["spec"]["initContainers"][0]["name"] for pod in pods] == ["mfud"] * 8
    assert all(pod["spec"]["containers"][0]["env"][-1]["name"] == "MFUD_RUN" for pod in pods)
    assert objections(pods, "restricted") == ""

    database = manifest("apps/v1", "StatefulSet", {"template": pod_template()}, app="redis")
    assert kustomize(KUBERNETES / "sidecar/nvidia", database) == [database]


@pytest.mark.heavy
def test_a_job_may_name_its_own_run(kustomize, objections):
    job = workload("job")
    job["metadata"]["labels"] = {"mfud-skip": "run"}
    job["spec"]["template"]["spec"]["containers"][0]["env"] = [{"name": "MFUD_RUN", "value": "mine"}]
    (built,) = kustomize(KUBERNETES / "sidecar/basic", job)
    spec = built["spec"]["template"]["spec"]
    assert spec["initContainers"][0]["name"] == "mfud"
    assert spec["containers"][0]["env"] == [{"name": "MFUD_RUN", "value": "mine"}]
    assert objections([built]) == ""

"""Writes the manifests that repeat other files. Run it after changing the rules, or with a folder to write there."""

from __future__ import annotations

import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

DEPLOY = Path(__file__).parent


class Template(NamedTuple):
    """Where a kind of workload keeps a pod template."""

    kind: str
    path: str
    run_name: str  # the variable in pod.yaml that holds it
    unless: str = ""  # the value of the label `mfud-skip` that leaves it alone, beside `all`
    only_with: str = ""  # a label that it must have
    group: str = ""  # where two kinds have one name


JOBSET = "spec.replicatedJobs.*.template.spec.template"
RUNTIME = "spec.template.spec.replicatedJobs.[name=node].template.spec.template"
TEMPLATES = [
    Template("Job", "spec.template", "job", group="batch"),
    Template("Job", "spec.tasks.*.template", "volcano", group="batch.volcano.sh"),
    Template("JobSet", JOBSET, "jobset"),
    Template("PyTorchJob", "spec.pytorchReplicaSpecs.Master.template", "pytorchjob", unless="master"),
    Template("PyTorchJob", "spec.pytorchReplicaSpecs.Worker.template", "pytorchjob", unless="worker"),
    Template("MPIJob", "spec.mpiReplicaSpecs.Worker.template", "pytorchjob"),
    Template("TrainingRuntime", RUNTIME, "jobset"),
    Template("ClusterTrainingRuntime", RUNTIME, "jobset"),
    Template("RayJob", "spec.rayClusterSpec.workerGroupSpecs.*.template", "ray"),
    Template("RayCluster", "spec.workerGroupSpecs.*.template", "ray"),
    Template("LeaderWorkerSet", "spec.leaderWorkerTemplate.workerTemplate", "lws"),
    # Kustomize would create this one where it is missing, as it usually is.
    Template("LeaderWorkerSet", "spec.leaderWorkerTemplate.leaderTemplate", "lws", only_with="mfud=leader"),
    # Most of these two are no trainers.
    Template("StatefulSet", "spec.template", "statefulset", only_with="mfud=enabled"),
    Template("Pod", "", "pod", only_with="mfud=enabled"),
]


def prometheus_rule() -> str:
    files = (DEPLOY / "prometheus" / name for name in ("recording.yaml", "alerts.yaml"))
    groups = "\n".join(path.read_text().partition("\ngroups:\n")[2] for path in files)
    head = "apiVersion: monitoring.coreos.com/v1\nkind: PrometheusRule\nmetadata:\n  name: mfud\nspec:\n  groups:\n"
    return head + textwrap.indent(groups, "  ")


def injection() -> str:
    """Replacements, unlike patches, add to a list of a custom resource whether or not it is there already."""
    text = "apiVersion: kustomize.config.k8s.io/v1alpha1\nkind: Component\nreplacements:\n"
    for source, target in [
        ("metadata.labels.mfud-sidecar", "metadata.labels.mfud-sidecar"),
        ("spec.initContainers.0", "spec.initContainers.[name=mfud]"),
        ("spec.volumes.0", "spec.volumes.[name=mfud]"),
        ("spec.volumes.0.name", "spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"),
    ]:
        text += replacement(source, target, TEMPLATES)
    for run_name in dict.fromkeys(template.run_name for template in TEMPLATES):
        source = f"spec.containers.0.env.[name={run_name}].valueFrom"
        templates = [template for template in TEMPLATES if template.run_name == run_name]
        text += replacement(source, "spec.containers.*.env.[name=MFUD_RUN].valueFrom", templates, unless="run")
    return text


def replacement(source: str, target: str, templates: list[Template], unless: str = "") -> str:
    text = f'  - source: {{ kind: Pod, name: mfud-sidecar, fieldPath: "{source}" }}\n    targets:\n'
    for template in templates:
        skipped = ", ".join(filter(None, ["all", template.unless, unless]))
        labels = ", ".join(filter(None, [f"mfud-skip notin ({skipped})", template.only_with]))
        group = f'group: "{template.group}", ' if template.group else ""
        path = ".".join(filter(None, [template.path, target]))
        text += (
            f'      - select: {{ {group}kind: {template.kind}, labelSelector: "{labels}" }}\n'
            f'        fieldPaths: ["{path}"]\n'
            "        options: { create: true }\n"
        )
    return text


def main(folder: Path) -> None:
    for name, text in [
        ("monitoring/prometheusrule.yaml", prometheus_rule()),
        ("sidecar/parts/inject/kustomization.yaml", injection()),
    ]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("# Written by deploy/generate.py.\n" + text)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else DEPLOY / "kubernetes")

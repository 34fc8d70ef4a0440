# Written by deploy/generate.py.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
replacements:
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "metadata.labels.mfud-sidecar" }
    targets:
      - select: { kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: JobSet, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.replicatedJobs.*.template.spec.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: PyTorchJob, labelSelector: "mfud-skip notin (all, master)" }
        fieldPaths: ["spec.pytorchReplicaSpecs.Master.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: PyTorchJob, labelSelector: "mfud-skip notin (all, worker)" }
        fieldPaths: ["spec.pytorchReplicaSpecs.Worker.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: TrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: ClusterTrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.initContainers.0" }
    targets:
      - select: { kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: JobSet, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.replicatedJobs.*.template.spec.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: PyTorchJob, labelSelector: "mfud-skip notin (all, master)" }
        fieldPaths: ["spec.pytorchReplicaSpecs.Master.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: PyTorchJob, labelSelector: "mfud-skip notin (all, worker)" }
        fieldPaths: ["spec.pytorchReplicaSpecs.Worker.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: TrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: ClusterTrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.volumes.0" }
    targets:
      - select: { kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: JobSet, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.replicatedJobs.*.template.spec.template.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: PyTorchJob, labelSelector: "mfud-skip notin (all, master)" }
        fieldPaths: ["spec.pytorchReplicaSpecs.Master.template.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: PyTorchJob, labelSelector: "mfud-skip notin (all, worker)" }
        fieldPaths: ["spec.pytorchReplicaSpecs.Worker.template.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: TrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: ClusterTrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.volumes.[name=mfud]"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.volumes.0.name" }
    targets:
      - select: { kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: JobSet, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.replicatedJobs.*.template.spec.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: PyTorchJob, labelSelector: "mfud-skip notin (all, master)" }
        fieldPaths: ["spec.pytorchReplicaSpecs.Master.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: PyTorchJob, labelSelector: "mfud-skip notin (all, worker)" }
        fieldPaths: ["spec.pytorchReplicaSpecs.Worker.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: TrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: ClusterTrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.containers.0.env.[name=job].valueFrom" }
    targets:
      - select: { kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.containers.0.env.[name=jobset].valueFrom" }
    targets:
      - select: { kind: JobSet, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.replicatedJobs.*.template.spec.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
      - select: { kind: TrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
      - select: { kind: ClusterTrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.containers.0.env.[name=pytorchjob].valueFrom" }
    targets:
      - select: { kind: PyTorchJob, labelSelector: "mfud-skip notin (all, master)" }
        fieldPaths: ["spec.pytorchReplicaSpecs.Master.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
      - select: { kind: PyTorchJob, labelSelector: "mfud-skip notin (all, worker)" }
        fieldPaths: ["spec.pytorchReplicaSpecs.Worker.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }

# Written by deploy/generate.py.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
replacements:
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "metadata.labels.mfud-sidecar" }
    targets:
      - select: { group: "batch", kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { group: "batch.volcano.sh", kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.tasks.*.template.metadata.labels.mfud-sidecar"]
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
      - select: { kind: MPIJob, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.mpiReplicaSpecs.Worker.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: TrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: ClusterTrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: RayJob, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.rayClusterSpec.workerGroupSpecs.*.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: RayCluster, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.workerGroupSpecs.*.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: LeaderWorkerSet, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: LeaderWorkerSet, labelSelector: "mfud-skip notin (all), mfud=leader" }
        fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: StatefulSet, labelSelector: "mfud-skip notin (all), mfud=enabled" }
        fieldPaths: ["spec.template.metadata.labels.mfud-sidecar"]
        options: { create: true }
      - select: { kind: Pod, labelSelector: "mfud-skip notin (all), mfud=enabled" }
        fieldPaths: ["metadata.labels.mfud-sidecar"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.initContainers.0" }
    targets:
      - select: { group: "batch", kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { group: "batch.volcano.sh", kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.tasks.*.template.spec.initContainers.[name=mfud]"]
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
      - select: { kind: MPIJob, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.mpiReplicaSpecs.Worker.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: TrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: ClusterTrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: RayJob, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.rayClusterSpec.workerGroupSpecs.*.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: RayCluster, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.workerGroupSpecs.*.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: LeaderWorkerSet, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: LeaderWorkerSet, labelSelector: "mfud-skip notin (all), mfud=leader" }
        fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: StatefulSet, labelSelector: "mfud-skip notin (all), mfud=enabled" }
        fieldPaths: ["spec.template.spec.initContainers.[name=mfud]"]
        options: { create: true }
      - select: { kind: Pod, labelSelector: "mfud-skip notin (all), mfud=enabled" }
        fieldPaths: ["spec.initContainers.[name=mfud]"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.volumes.0" }
    targets:
      - select: { group: "batch", kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { group: "batch.volcano.sh", kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.tasks.*.template.spec.volumes.[name=mfud]"]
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
      - select: { kind: MPIJob, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.mpiReplicaSpecs.Worker.template.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: TrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: ClusterTrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: RayJob, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.rayClusterSpec.workerGroupSpecs.*.template.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: RayCluster, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.workerGroupSpecs.*.template.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: LeaderWorkerSet, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: LeaderWorkerSet, labelSelector: "mfud-skip notin (all), mfud=leader" }
        fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: StatefulSet, labelSelector: "mfud-skip notin (all), mfud=enabled" }
        fieldPaths: ["spec.template.spec.volumes.[name=mfud]"]
        options: { create: true }
      - select: { kind: Pod, labelSelector: "mfud-skip notin (all), mfud=enabled" }
        fieldPaths: ["spec.volumes.[name=mfud]"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.volumes.0.name" }
    targets:
      - select: { group: "batch", kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { group: "batch.volcano.sh", kind: Job, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.tasks.*.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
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
      - select: { kind: MPIJob, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.mpiReplicaSpecs.Worker.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: TrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: ClusterTrainingRuntime, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: RayJob, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.rayClusterSpec.workerGroupSpecs.*.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: RayCluster, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.workerGroupSpecs.*.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: LeaderWorkerSet, labelSelector: "mfud-skip notin (all)" }
        fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: LeaderWorkerSet, labelSelector: "mfud-skip notin (all), mfud=leader" }
        fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: StatefulSet, labelSelector: "mfud-skip notin (all), mfud=enabled" }
        fieldPaths: ["spec.template.spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
      - select: { kind: Pod, labelSelector: "mfud-skip notin (all), mfud=enabled" }
        fieldPaths: ["spec.containers.*.volumeMounts.[mountPath=/run/mfud].name"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.containers.0.env.[name=job].valueFrom" }
    targets:
      - select: { group: "batch", kind: Job, labelSelector: "mfud-skip notin (all, run)" }
        fieldPaths: ["spec.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.containers.0.env.[name=volcano].valueFrom" }
    targets:
      - select: { group: "batch.volcano.sh", kind: Job, labelSelector: "mfud-skip notin (all, run)" }
        fieldPaths: ["spec.tasks.*.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.containers.0.env.[name=jobset].valueFrom" }
    targets:
      - select: { kind: JobSet, labelSelector: "mfud-skip notin (all, run)" }
        fieldPaths: ["spec.replicatedJobs.*.template.spec.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
      - select: { kind: TrainingRuntime, labelSelector: "mfud-skip notin (all, run)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
      - select: { kind: ClusterTrainingRuntime, labelSelector: "mfud-skip notin (all, run)" }
        fieldPaths: ["spec.template.spec.replicatedJobs.[name=node].template.spec.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.containers.0.env.[name=pytorchjob].valueFrom" }
    targets:
      - select: { kind: PyTorchJob, labelSelector: "mfud-skip notin (all, master, run)" }
        fieldPaths: ["spec.pytorchReplicaSpecs.Master.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
      - select: { kind: PyTorchJob, labelSelector: "mfud-skip notin (all, worker, run)" }
        fieldPaths: ["spec.pytorchReplicaSpecs.Worker.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
      - select: { kind: MPIJob, labelSelector: "mfud-skip notin (all, run)" }
        fieldPaths: ["spec.mpiReplicaSpecs.Worker.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.containers.0.env.[name=ray].valueFrom" }
    targets:
      - select: { kind: RayJob, labelSelector: "mfud-skip notin (all, run)" }
        fieldPaths: ["spec.rayClusterSpec.workerGroupSpecs.*.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
      - select: { kind: RayCluster, labelSelector: "mfud-skip notin (all, run)" }
        fieldPaths: ["spec.workerGroupSpecs.*.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.containers.0.env.[name=lws].valueFrom" }
    targets:
      - select: { kind: LeaderWorkerSet, labelSelector: "mfud-skip notin (all, run)" }
        fieldPaths: ["spec.leaderWorkerTemplate.workerTemplate.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
      - select: { kind: LeaderWorkerSet, labelSelector: "mfud-skip notin (all, run), mfud=leader" }
        fieldPaths: ["spec.leaderWorkerTemplate.leaderTemplate.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.containers.0.env.[name=statefulset].valueFrom" }
    targets:
      - select: { kind: StatefulSet, labelSelector: "mfud-skip notin (all, run), mfud=enabled" }
        fieldPaths: ["spec.template.spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }
  - source: { kind: Pod, name: mfud-sidecar, fieldPath: "spec.containers.0.env.[name=pod].valueFrom" }
    targets:
      - select: { kind: Pod, labelSelector: "mfud-skip notin (all, run), mfud=enabled" }
        fieldPaths: ["spec.containers.*.env.[name=MFUD_RUN].valueFrom"]
        options: { create: true }

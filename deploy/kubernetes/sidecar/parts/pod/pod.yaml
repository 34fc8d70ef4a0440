# What ../inject and the Helm chart copy into a workload. This Pod itself is never applied.
apiVersion: v1
kind: Pod
metadata:
  name: mfud-sidecar
  labels:
    mfud-sidecar: enabled
  annotations:
    config.kubernetes.io/local-config: "true"
spec:
  initContainers:
    # It has no probes: one at start-up would hold back the trainer, and one of readiness the pod's DNS name.
    - name: mfud
      image: mfud
      restartPolicy: Always
      args:
        - serve
        - --socket-mode=0666 # the trainer may have any uid, and only this pod sees the volume
        - --install-client=/run/mfud/client
        - --drain=20s # more than a scrape interval, less than the default grace period
      env:
        - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
        - { name: POD_NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
        - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
      envFrom:
        - configMapRef: { name: mfud, optional: true }
        - secretRef: { name: mfud, optional: true }
      ports:
        - { name: mfud, containerPort: 9638 }
      # Equal, so that a Guaranteed pod stays one and keeps its pinned CPUs.
      resources:
        requests: { cpu: 100m, memory: 256Mi }
        limits: { cpu: 100m, memory: 256Mi }
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
        seccompProfile: { type: RuntimeDefault }
      volumeMounts:
        - { name: mfud, mountPath: /run/mfud }
  containers:
    - name: trainer
      # The run is named after the workload, which each controller puts into a label of its own.
      env:
        - { name: job, valueFrom: { fieldRef: { fieldPath: "metadata.labels['batch.kubernetes.io/job-name']" } } }
        - { name: jobset, valueFrom: { fieldRef: { fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']" } } }
        - { name: pytorchjob, valueFrom: { fieldRef: { fieldPath: "metadata.labels['training.kubeflow.org/job-name']" } } }
        - { name: volcano, valueFrom: { fieldRef: { fieldPath: "metadata.labels['volcano.sh/job-name']" } } }
        - { name: ray, valueFrom: { fieldRef: { fieldPath: "metadata.labels['ray.io/cluster']" } } }
        - { name: lws, valueFrom: { fieldRef: { fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/name']" } } }
        - { name: statefulset, valueFrom: { fieldRef: { fieldPath: "metadata.labels['app.kubernetes.io/name']" } } }
        - { name: pod, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
  volumes:
    - { name: mfud, emptyDir: {} }

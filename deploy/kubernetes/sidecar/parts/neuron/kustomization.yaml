apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # neuron-monitor opens /dev/neuron*, which the device plugin gives to the trainer alone. Privileges and memory
  # follow AWS's own monitor. The second mount shows the disk under the trainer's default compile cache.
  - patch: |
      apiVersion: v1
      kind: Pod
      metadata:
        name: mfud-sidecar
      spec:
        initContainers:
          - name: mfud
            image: mfud-neuron
            resources:
              requests: { cpu: 250m, memory: 512Mi }
              limits: { cpu: 250m, memory: 512Mi }
            securityContext:
              $patch: replace
              privileged: true
              runAsNonRoot: false
              runAsUser: 0
              readOnlyRootFilesystem: true
            volumeMounts:
              - { name: mfud, mountPath: /var/tmp/neuron-compile-cache, readOnly: true }

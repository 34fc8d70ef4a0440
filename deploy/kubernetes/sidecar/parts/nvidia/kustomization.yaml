apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # The NVIDIA runtime then mounts NVML and shows every GPU of the node, without taking one from the trainer.
  - patch: |
      apiVersion: v1
      kind: Pod
      metadata:
        name: mfud-sidecar
      spec:
        initContainers:
          - name: mfud
            env:
              - { name: NVIDIA_VISIBLE_DEVICES, value: all }
              - { name: NVIDIA_DRIVER_CAPABILITIES, value: utility }

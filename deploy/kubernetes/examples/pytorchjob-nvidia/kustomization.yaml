apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../workloads/pytorchjob]
components: [../../sidecar/nvidia]
images:
  - { name: mfud, newName: registry.example/mfud, newTag: 0.1.0 }
patches:
  - target: { kind: PyTorchJob }
    patch: |
      - op: add
        path: /spec/pytorchReplicaSpecs/Master/template/spec/containers/0/resources
        value: { limits: { nvidia.com/gpu: 8 } }
      - op: add
        path: /spec/pytorchReplicaSpecs/Worker/template/spec/containers/0/resources
        value: { limits: { nvidia.com/gpu: 8 } }

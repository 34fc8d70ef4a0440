apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../workloads/pytorchjob]
components: [../../sidecar/neuron]
images:
  - { name: mfud-neuron, newName: registry.example/mfud-neuron, newTag: 0.1.0 }
patches:
  - target: { kind: PyTorchJob }
    patch: |
      - op: add
        path: /spec/pytorchReplicaSpecs/Master/template/spec/containers/0/resources
        value: { limits: { aws.amazon.com/neuron: 2 } }
      - op: add
        path: /spec/pytorchReplicaSpecs/Worker/template/spec/containers/0/resources
        value: { limits: { aws.amazon.com/neuron: 2 } }

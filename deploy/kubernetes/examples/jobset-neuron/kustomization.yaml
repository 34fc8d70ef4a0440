apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../workloads/jobset]
components: [../../sidecar/neuron]
images:
  - { name: mfud-neuron, newName: registry.example/mfud-neuron, newTag: 0.1.0 }
patches:
  - target: { kind: JobSet }
    patch: |
      - op: add
        path: /spec/replicatedJobs/0/template/spec/template/spec/containers/0/resources
        value: { limits: { aws.amazon.com/neuron: 2 } }

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../workloads/jobset]
components: [../../sidecar/nvidia]
images:
  - { name: mfud, newName: registry.example/mfud, newTag: 0.1.0 }
patches:
  - target: { kind: JobSet }
    patch: |
      - op: add
        path: /spec/replicatedJobs/0/template/spec/template/spec/containers/0/resources
        value: { limits: { nvidia.com/gpu: 8 } }

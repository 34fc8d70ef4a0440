apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../workloads/job]
components: [../../sidecar/nvidia]
images:
  - { name: mfud, newName: registry.example/mfud, newTag: 0.1.0 }
patches:
  - target: { kind: Job }
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/resources
        value: { limits: { nvidia.com/gpu: 8 } }

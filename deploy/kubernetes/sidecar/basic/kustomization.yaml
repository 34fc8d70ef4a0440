# The sidecar without access to devices: MFU, and no hardware counters.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../parts/pod, ../parts/inject]

# The sidecar with NVML.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../parts/pod, ../parts/nvidia, ../parts/inject]

# The sidecar with neuron-monitor. It is privileged.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../parts/pod, ../parts/neuron, ../parts/inject]

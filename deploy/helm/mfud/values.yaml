# The sidecar's image, as built from deploy/Dockerfile. Every labelled namespace must be able to pull it.
image: ""

injection:
  # Needs MutatingAdmissionPolicy. Without it, turn this off and use the Kustomize component.
  enabled: true
  # A container that has a limit on a resource with one of these prefixes, or a resource claim, is a trainer.
  accelerators: [nvidia.com/gpu, nvidia.com/mig-, amd.com/gpu, aws.amazon.com/neuron, google.com/tpu]
  # Puts the client on the trainer's PYTHONPATH. That hides a PYTHONPATH which only the image sets.
  pythonPath: true
  # The sidecar of a hostNetwork pod takes the node's port 9638, so that only one such pod fits on a node.
  hostNetwork: false
  # Asks the GPU Operator's NRI plugin to show the sidecar the GPUs.
  nvidiaNri: false
  # The image of deploy/Dockerfile.neuron. With it, Neuron pods get the privileged sidecar that reads their devices,
  # unless their namespace's Pod Security label forbids that.
  neuronImage: ""

# The PodMonitor and the PrometheusRule. They need the Prometheus operator.
monitoring:
  enabled: true
  # Those that your Prometheus selects by, such as `release: kube-prometheus-stack`.
  labels: {}
  # The pod label that says whose device-hours these are.
  teamLabel: team
  # With these, alerts carry `dashboard_url` and `runbook_url`. The second is where you serve docs/runbook.md.
  grafanaUrl: ""
  runbookUrl: ""

dashboards:
  enabled: true
  # Those that Grafana's dashboard sidecar selects ConfigMaps by.
  labels:
    grafana_dashboard: "1"
  # Of a device-hour, in any currency.
  price: 0

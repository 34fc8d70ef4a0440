apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: mfud
spec:
  namespaceSelector:
    any: true
  selector:
    matchLabels:
      mfud-sidecar: enabled
  podMetricsEndpoints:
    - port: mfud
      interval: 15s # under the sidecar's --drain
      relabelings:
        - { action: replace, targetLabel: job, replacement: mfud }
        # An address passes on to other pods, whose figures the rules would then mix with this one's.
        - { action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name] }
        - { action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name] }
        - { action: replace, targetLabel: team, sourceLabels: [__meta_kubernetes_pod_label_team] }

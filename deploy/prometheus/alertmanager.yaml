# A starting point. Grouping makes one message of the device alerts that a crash raises on many nodes at once.
route:
  receiver: training
  group_by: [alertname, namespace, run]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 4h
receivers:
  - name: training
    webhook_configs:
      - url: http://127.0.0.1:5001/ # yours

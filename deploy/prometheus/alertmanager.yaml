# A starting point. Grouping makes one message of the device alerts that a crash raises on many nodes at once.
route:
  receiver: training
  group_by: [alertname, namespace, run]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 4h
  routes:
    # These also end when they have merely grown old, so "resolved" would be said of a dead job or a broken GPU.
    - matchers: [severity = critical]
      receiver: training-outages
receivers:
  - name: training
    webhook_configs:
      - url: http://127.0.0.1:5001/ # yours
  - name: training-outages
    webhook_configs:
      - url: http://127.0.0.1:5001/ # yours
        send_resolved: false

apiVersion: 1
providers:
  - name: mfud
    type: file
    options:
      path: /etc/grafana/mfud

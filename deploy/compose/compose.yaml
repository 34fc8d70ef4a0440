# A simulated job, Prometheus and Grafana: docker compose -f deploy/compose/compose.yaml up --build
# Grafana has no login here, so the ports are published on loopback alone.
name: mfud-demo
services:
  mfud:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command: [demo]
    read_only: true
    tmpfs: [/tmp]
    ports: ["127.0.0.1:9638:9638"]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus:/etc/prometheus/mfud:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/mfud/run.json
    volumes:
      - ./datasources.yaml:/etc/grafana/provisioning/datasources/mfud.yaml:ro
      - ./dashboards.yaml:/etc/grafana/provisioning/dashboards/mfud.yaml:ro
      - ../../dashboards/json:/etc/grafana/mfud:ro
    ports: ["127.0.0.1:3000:3000"]

global:
  scrape_interval: 5s
rule_files: [mfud/recording.yaml, mfud/alerts.yaml]
scrape_configs:
  - job_name: mfud
    static_configs:
      - targets: [mfud:9638]

global:
  scrape_interval: 15s # under the jobs' --drain
rule_files: [../prometheus/recording.yaml, ../prometheus/alerts.yaml]
scrape_configs:
  - job_name: mfud
    # Daemons that train.sbatch starts. Changes on a network file system are seen only at a refresh.
    file_sd_configs:
      - files: [/shared/mfud/targets/*.yaml]
        refresh_interval: 15s
    # Daemons that systemd runs. The label makes it an alert when one is down between jobs too.
    static_configs:
      - targets: [gpu-001:9638, gpu-002:9638]
        labels:
          lifetime: node

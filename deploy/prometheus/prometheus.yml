# For the Compose stack, where a service's name resolves to all of its replicas.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: offramp
    dns_sd_configs:
      - names: [emails-ingestor, emails-worker, prioritizer, committer, lag-monitor, console]
        type: A
        port: 9090
        refresh_interval: 5s

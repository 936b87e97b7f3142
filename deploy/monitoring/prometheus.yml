global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: tokenmill
    static_configs:
      - targets: ["tokenmill:8000"]

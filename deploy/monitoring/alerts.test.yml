rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tokenmill:num_requests_running{model_name="m"}', values: 3x12}
      - {series: 'tokenmill:model_steps_total{model_name="m"}', values: 0+100x5 500x6}
    alert_rule_test:
      - {eval_time: 5m, alertname: TokenmillStalled, exp_alerts: []}
      - eval_time: 11m
        alertname: TokenmillStalled
        exp_alerts:
          - exp_labels: {severity: critical, model_name: m}
            exp_annotations: {summary: "m has requests, and takes no steps."}
  - interval: 1m
    input_series:
      - {series: 'tokenmill:http_requests_total{instance="a", status="200"}', values: 0+600x15}
      - {series: 'tokenmill:http_requests_total{instance="a", status="429"}', values: 0+60x15}
    alert_rule_test:
      - {eval_time: 5m, alertname: TokenmillRefusing, exp_alerts: []}
      - eval_time: 15m
        alertname: TokenmillRefusing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, status: "429"}
            exp_annotations: {summary: "a turns requests away. Add replicas."}

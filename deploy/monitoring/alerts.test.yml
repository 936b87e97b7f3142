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

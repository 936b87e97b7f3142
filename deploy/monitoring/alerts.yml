groups:
  - name: tokenmill
    rules:
      - alert: TokenmillDown
        expr: up{job="tokenmill"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer scrapes."}
      - alert: TokenmillStalled
        expr: tokenmill:num_requests_running > 0 and rate(tokenmill:model_steps_total[2m]) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model_name }} has requests, and takes no steps."}
      - alert: TokenmillFailingRequests
        expr: rate(tokenmill:request_success_total{finished_reason="error"}[5m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} fails requests. Its log has the cause."}
      - alert: TokenmillQueueing
        expr: histogram_quantile(0.9, rate(tokenmill:request_queue_time_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests for {{ $labels.model_name }} wait over 10 s. Add replicas."}
      - alert: TokenmillRefusing
        expr: rate(tokenmill:http_requests_total{status="429"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} turns requests away. Add replicas."}
      - alert: TokenmillShortOfCache
        expr: rate(tokenmill:num_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} pauses requests. Raise --kv-cache-mb."}

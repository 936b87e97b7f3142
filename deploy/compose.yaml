# Tokenmill on :8000, Prometheus on :9090 and Grafana on :3000, all on loopback.
#   docker compose -f deploy/compose.yaml up
name: tokenmill
services:
  tokenmill:
    build: ..
    command: [serve, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment: [HF_TOKEN, TOKENMILL_API_KEY, TOKENMILL_ADMIN_KEY, TOKENMILL_ALLOWED_HOST]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/models"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 30s
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana-source.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./monitoring/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/tokenmill.yml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/tokenmill.json:ro
volumes:
  models:

apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: tokenmill
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tokenmill}
  endpoints:
    - {port: http, path: /metrics, interval: 15s}

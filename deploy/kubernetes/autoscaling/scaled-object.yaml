apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tokenmill
spec:
  scaleTargetRef: {name: tokenmill}
  minReplicaCount: 2
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(tokenmill:num_requests_waiting{job="tokenmill"})
        threshold: "4"
    # Without this, the replicas that emptied the queue would be taken away again.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(tokenmill:num_requests_running{job="tokenmill"})
        threshold: "24"

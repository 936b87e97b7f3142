apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenmill
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tokenmill}

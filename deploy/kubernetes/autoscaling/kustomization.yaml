# Needs KEDA, and the Prometheus operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../monitoring, scaled-object.yaml]
patches:
  - target: {kind: Deployment}
    patch: |-  # Or each apply would undo the autoscaler's work.
      - {op: remove, path: /spec/replicas}

# Needs the Prometheus operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, service-monitor.yaml]

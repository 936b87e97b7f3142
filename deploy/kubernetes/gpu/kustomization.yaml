# Needs NVIDIA's device plugin, and the image built with `--target cuda`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: tokenmill, newTag: 0.1.0-cuda}
configMapGenerator:
  - name: tokenmill-model
    behavior: merge
    literals: [STORE_NAME=smollm2-135m-fp16-v2, PRECISION=fp16]
replacements:
  - source: {kind: ConfigMap, name: tokenmill-model, fieldPath: data.STORE_NAME}
    targets:
      - select: {kind: Job}
        fieldPaths: [metadata.name]
patches:
  - target: {kind: Deployment}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu, value: 1}
      - {op: add, path: /spec/template/spec/tolerations, value: [{key: nvidia.com/gpu, operator: Exists}]}

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [store.yaml, export.yaml, deployment.yaml, service.yaml, disruption-budget.yaml]
images:
  - {name: tokenmill, newName: tokenmill, newTag: 0.1.0}  # Where you pushed it.
configMapGenerator:
  # The map's name ends in a hash of these, so a change rolls the pods. STORE_NAME also names the Job.
  - name: tokenmill-model
    literals:
      - CHECKPOINT=HuggingFaceTB/SmolLM2-135M-Instruct
      - STORE_NAME=smollm2-135m-v2
      - PRECISION=int8
replacements:
  - source: {kind: ConfigMap, name: tokenmill-model, fieldPath: data.STORE_NAME}
    targets:
      - select: {kind: Job}
        fieldPaths: [metadata.name]

apiVersion: batch/v1
kind: Job
metadata:
  name: export
spec:
  backoffLimit: 2
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: export
          image: tokenmill
          args: [export, $(CHECKPOINT), --output, /models/$(STORE_NAME), --precision, $(PRECISION)]
          envFrom:
            - configMapRef: {name: tokenmill-model}
          env:
            - {name: HF_HOME, value: /tmp/huggingface}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenmill-hub, key: token, optional: true}
          resources:
            requests: {cpu: "2", memory: 6Gi}
            limits: {memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: tokenmill-store}
        - {name: tmp, emptyDir: {}}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenmill
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: tokenmill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenmill}
    spec:
      terminationGracePeriodSeconds: 75  # The pre-stop delay, then --grace-period, then some.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: wait-for-export
          image: tokenmill
          command: [sh, -c, 'until test -f "/models/$STORE_NAME/tokenmill.json"; do sleep 2; done']
          envFrom:
            - configMapRef: {name: tokenmill-model}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /models, readOnly: true}
      containers:
        - name: tokenmill
          image: tokenmill
          args: [serve, $(STORE_NAME), --served-model-name, default, --served-model-name, $(STORE_NAME), --grace-period, "60"]
          envFrom:
            - configMapRef: {name: tokenmill-model}
          env:
            - name: TOKENMILL_API_KEY
              valueFrom:
                secretKeyRef: {name: tokenmill-keys, key: api-keys}
            - name: TOKENMILL_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: tokenmill-keys, key: admin-key, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 10}  # Until the proxies have heard that the pod is going.
          resources:  # The limits set the default threads and cache budget.
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: tokenmill-store, readOnly: true}
        - {name: tmp, emptyDir: {}}

apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tokenmill-store
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}

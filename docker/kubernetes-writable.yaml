# The one server that owns some writable tensors. It needs the secret `opserve`, with `api-key` and `read-key`.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: opserve-writable
spec:
  replicas: 1  # A second would have tensors of its own.
  serviceName: opserve-writable
  selector:
    matchLabels: {app: opserve-writable}
  template:
    metadata:
      labels: {app: opserve-writable}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: opserve
          image: opserve:0.1.0
          args: [serve, --grpc-port=8001, --strict-readiness, --data=/data/tensors]
          env:
            - name: OPSERVE_API_KEY
              valueFrom: {secretKeyRef: {name: opserve, key: api-key}}
            - name: OPSERVE_READ_KEY
              valueFrom: {secretKeyRef: {name: opserve, key: read-key}}
          ports: [{name: http, containerPort: 8000}, {name: grpc, containerPort: 8001}]
          startupProbe: {httpGet: {path: /v2/health/live, port: http}, periodSeconds: 2, failureThreshold: 300}
          livenessProbe: {httpGet: {path: /v2/health/live, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /v2/health/ready, port: http}, periodSeconds: 5, timeoutSeconds: 3}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {cpu: "2", memory: 8Gi}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: kernels, mountPath: /var/cache/opserve}
      volumes:
        - {name: kernels, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: v1
kind: Service
metadata:
  name: opserve-writable
spec:
  selector: {app: opserve-writable}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}

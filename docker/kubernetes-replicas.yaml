# Replicas for ops, models and read-only tables. They have only a read key, since a write would reach just one of them.
# It needs the secret `opserve` with `read-key`, and the claim `opserve-models`, which several pods can read.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: opserve
spec:
  replicas: 2
  selector:
    matchLabels: {app: opserve}
  template:
    metadata:
      labels: {app: opserve}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: opserve
          image: opserve:0.1.0
          args: [serve, --grpc-port=8001, --strict-readiness]
          env:
            - name: OPSERVE_READ_KEY
              valueFrom: {secretKeyRef: {name: opserve, key: read-key}}
          ports: [{name: http, containerPort: 8000}, {name: grpc, containerPort: 8001}]
          startupProbe: {httpGet: {path: /v2/health/live, port: http}, periodSeconds: 2, failureThreshold: 300}
          livenessProbe: {httpGet: {path: /v2/health/live, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /v2/health/ready, port: http}, periodSeconds: 5, timeoutSeconds: 3}
          # The service needs a moment to stop sending requests here.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: kernels, mountPath: /var/cache/opserve}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: opserve-models, readOnly: true}}
        - {name: kernels, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: opserve
spec:
  selector: {app: opserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}

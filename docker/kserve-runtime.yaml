# An InferenceService picks it with `runtime: opserve`. Its storage holds one ONNX model.
# It gets HTTP, or gRPC with `protocolVersion: grpc-v2` and `ports: [{name: h2c, containerPort: 9000}]`.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: opserve
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: onnx, version: "1", autoSelect: false}  # Triton's runtime already claims the format.
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: opserve:0.1.0
      # Without the secret `opserve` it has no key, and KServe's gateway must decide who reaches it.
      args:
        [serve, --port=8080, --grpc-port=9000, --models=/mnt/models, "--model-name={{.Name}}", --strict-readiness, --no-auth]
      env:
        - name: OPSERVE_READ_KEY
          valueFrom: {secretKeyRef: {name: opserve, key: read-key, optional: true}}
      readinessProbe: {httpGet: {path: /v2/health/ready, port: 8080}, periodSeconds: 5, timeoutSeconds: 3}
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts: [{name: kernels, mountPath: /var/cache/opserve}]
  volumes: [{name: kernels, emptyDir: {}}]

# Keyed tables on eight shards, behind two fronts. It needs the KubeRay operator, an image built with EXTRAS=ray, the
# secret `opserve` with `api-key`, `read-key` and `ray-token`, and a ReadWriteMany claim `opserve-shards`.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: opserve
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams: {num-cpus: "0", include-dashboard: "false", object-store-memory: "100000000"}
    template:
      spec:
        enableServiceLinks: false
        securityContext: &pod {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
        containers:
          - name: ray
            image: &image opserve:0.1.0-ray
            env: &ray-variables
              - &home {name: HOME, value: /tmp}
              - &auth-mode {name: RAY_AUTH_MODE, value: token}
              - &auth-token {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: opserve, key: ray-token}}}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_worker_niceness, value: "0"}
            ports: [{name: gcs-server, containerPort: 6379}]
            # KubeRay's own probes need Ray's dashboard, which the image lacks.
            livenessProbe: {tcpSocket: {port: 6379}, initialDelaySeconds: 30}
            readinessProbe: {tcpSocket: {port: 6379}}
            resources:
              requests: {cpu: "1", memory: 2Gi}
              limits: {memory: 2Gi}
            volumeMounts:
              - {name: provider, mountPath: /tmp/ray_bootstrap_config.yaml, subPath: provider.yaml}
        volumes:
          - {name: provider, configMap: {name: opserve-ray-provider}}
  workerGroupSpecs:
    - groupName: shards
      # Four hold the shards, and the fifth has room for those of one that is lost.
      replicas: 5
      minReplicas: 5
      maxReplicas: 5
      # Each offers two shards of 8 GiB. Its limit is higher, since Ray and each process take some more.
      rayStartParams: {num-cpus: "2", memory: "17179869184", object-store-memory: "100000000", node-manager-port: "6380"}
      template:
        spec:
          enableServiceLinks: false
          securityContext: *pod
          containers:
            - name: ray
              image: *image
              env: *ray-variables
              livenessProbe: &raylet {tcpSocket: {port: 6380}, initialDelaySeconds: 30}
              readinessProbe: {tcpSocket: {port: 6380}}
              resources:
                requests: {cpu: "2", memory: 19Gi}
                limits: {memory: 19Gi}
              volumeMounts: [{name: shards, mountPath: /shared}]
          volumes:
            - {name: shards, persistentVolumeClaim: {claimName: opserve-shards}}
    - groupName: fronts
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {num-cpus: "0", object-store-memory: "100000000", node-manager-port: "6380"}
      template:
        metadata:
          labels: {app: opserve-front}
        spec:
          enableServiceLinks: false
          securityContext: *pod
          # A front joins through a node beside it, which it finds by its process and its sockets.
          shareProcessNamespace: true
          containers:
            - name: ray
              image: *image
              env: *ray-variables
              livenessProbe: *raylet
              readinessProbe: {tcpSocket: {port: 6380}}
              resources:
                requests: {cpu: 250m, memory: 1Gi}
                limits: {memory: 1Gi}
              volumeMounts: [&sockets {name: ray, mountPath: /tmp/ray}]
            - name: opserve
              image: *image
              args:
                - serve
                - --grpc-port=8001
                - --strict-readiness
                - --ray=auto
                - --shards=8
                - --shard-data=/shared/opserve
                - --shard-memory-bytes=8589934592
              env:
                - *home
                - *auth-mode
                - *auth-token
                - {name: OPSERVE_API_KEY, valueFrom: {secretKeyRef: {name: opserve, key: api-key}}}
                - {name: OPSERVE_READ_KEY, valueFrom: {secretKeyRef: {name: opserve, key: read-key}}}
              ports: [{name: http, containerPort: 8000}, {name: grpc, containerPort: 8001}]
              startupProbe: {httpGet: {path: /v2/health/live, port: http}, periodSeconds: 2, failureThreshold: 300}
              livenessProbe: {httpGet: {path: /v2/health/live, port: http}, timeoutSeconds: 5}
              readinessProbe: {httpGet: {path: /v2/health/ready, port: http}, periodSeconds: 5, timeoutSeconds: 3}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {memory: 4Gi}
              volumeMounts: [*sockets]
          volumes:
            - {name: ray, emptyDir: {}}
---
# With this file in its home, the head does not ask the cloud's metadata service who hosts it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: opserve-ray-provider
data:
  provider.yaml: "provider: {type: local}"
---
apiVersion: v1
kind: Service
metadata:
  name: opserve-front
spec:
  selector: {app: opserve-front}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}

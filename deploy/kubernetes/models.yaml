# Each model server is a TorchServe with its workers, kept alive by `torchberry serve`.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: torchberry-models
spec:
  serviceName: torchberry-models
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: torchberry-models}
  template:
    metadata:
      labels: {app: torchberry-models}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: models
          image: torchberry
          env:
            - {name: TORCHBERRY_MODELS, value: HuggingFaceTB/SmolLM2-360M-Instruct}
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            # Gateways read TorchServe's keys there, as they are renewed.
            - {name: TORCHBERRY_STATE_DIR, value: /state/$(POD)}
            # With no TLS, so the NetworkPolicy below must be enforced.
            - {name: TORCHBERRY_BACKEND_HOST, value: 0.0.0.0}
            - {name: TORCHBERRY_BACKEND_PLAINTEXT, value: "true"}
            - {name: TORCHBERRY_INFERENCE_PORT, value: "7070"}
            - {name: TORCHBERRY_MANAGEMENT_PORT, value: "8081"}
            # Its own port 8000 is for probes and Prometheus. No route leads there.
            - name: TORCHBERRY_API_KEY
              valueFrom:
                secretKeyRef: {name: torchberry, key: api-keys}
            - name: TORCHBERRY_METRICS_KEY
              valueFrom:
                secretKeyRef: {name: torchberry, key: metrics-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: inference, containerPort: 7070}
            - {name: management, containerPort: 8081}
          # The threads and the KV cache are sized from the limits. For GPUs, add nvidia.com/gpu.
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          # Half an hour to download and load.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          # Of the command alone, which replaces workers and TorchServe itself.
          livenessProbe:
            httpGet: {path: /, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: state, mountPath: /state}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: state, persistentVolumeClaim: {claimName: torchberry-state}}
---
# It needs a storage class that several nodes can mount, such as NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: torchberry-state
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
---
# It gives each pod the name that backends.toml lists. Gateways judge their health by themselves.
apiVersion: v1
kind: Service
metadata:
  name: torchberry-models
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: torchberry-models}
  ports:
    - {name: inference, port: 7070}
    - {name: management, port: 8081}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: torchberry-models
spec:
  podSelector:
    matchLabels: {app: torchberry-models}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: torchberry-gateway}
      ports: [{port: inference}, {port: management}]
    - ports: [{port: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: torchberry-models
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: torchberry-models}

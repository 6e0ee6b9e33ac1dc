# Each pod is a whole server: a gateway, and a TorchServe that only that gateway can reach.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: torchberry
spec:
  selector:
    matchLabels: {app: torchberry}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: torchberry}
    spec:
      # Or the Service would set TORCHBERRY_PORT, to an address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # 5 seconds to leave the Service, and 30 for running answers.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: torchberry
          image: torchberry
          env:
            - name: TORCHBERRY_MODELS
              value: HuggingFaceTB/SmolLM2-360M-Instruct
            # In plaintext, inside the cluster. Remove it if no client speaks gRPC.
            - name: TORCHBERRY_GRPC_PORT
              value: "50051"
            - name: API_KEYS
              valueFrom:
                secretKeyRef: {name: torchberry, key: api-keys}
            - name: METRICS_KEY
              valueFrom:
                secretKeyRef: {name: torchberry, key: metrics-key}
            - name: TORCHBERRY_API_KEY
              value: $(API_KEYS) $(METRICS_KEY)
            - name: TORCHBERRY_JWT_SECRET
              valueFrom:
                secretKeyRef: {name: torchberry, key: jwt-secret, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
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
          # Slow to fail, so that a pod keeps its callers while a worker is replaced.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          # Of the gateway alone. It replaces workers and TorchServe itself, and keeps their streams.
          livenessProbe:
            httpGet: {path: /, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: torchberry
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: torchberry}

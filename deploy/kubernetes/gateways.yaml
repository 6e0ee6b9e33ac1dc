# Gateways hold no model, and nothing that must last. Any of them serves any request.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: torchberry-gateway
spec:
  selector:
    matchLabels: {app: torchberry-gateway}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: torchberry-gateway}
    spec:
      # Or the Service would set TORCHBERRY_PORT, to an address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # 5 seconds to leave the Service, and 30 for running answers. Keyed ones then move on.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: torchberry
          env:
            - {name: TORCHBERRY_BACKENDS, value: /config/backends.toml}
            # In plaintext, inside the cluster. Remove it if no client speaks gRPC.
            - {name: TORCHBERRY_GRPC_PORT, value: "50051"}
            - name: STORE_PASSWORD
              valueFrom:
                secretKeyRef: {name: torchberry, key: store-password}
            - {name: TORCHBERRY_REDIS_URL, value: "redis://:$(STORE_PASSWORD)@torchberry-store:6379"}
            - name: TORCHBERRY_API_KEY
              valueFrom:
                secretKeyRef: {name: torchberry, key: api-keys}
            - name: TORCHBERRY_METRICS_KEY
              valueFrom:
                secretKeyRef: {name: torchberry, key: metrics-key}
            - name: TORCHBERRY_JWT_SECRET
              valueFrom:
                secretKeyRef: {name: torchberry, key: jwt-secret, optional: true}
            # For traces, add OTEL_EXPORTER_OTLP_ENDPOINT, such as http://otel-collector:4318.
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          # A gateway is one process, so it scales by replicas.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          # Slow to fail, so that a gateway keeps its callers while a worker is replaced.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          livenessProbe:
            httpGet: {path: /, port: http}
            initialDelaySeconds: 30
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
            - {name: config, mountPath: /config}
            - {name: state, mountPath: /state, readOnly: true}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: config, configMap: {name: torchberry-backends}}
        - {name: state, persistentVolumeClaim: {claimName: torchberry-state}}
---
apiVersion: v1
kind: Service
metadata:
  name: torchberry
spec:
  selector: {app: torchberry-gateway}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: kubernetes.io/ws}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: torchberry-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: torchberry-gateway}

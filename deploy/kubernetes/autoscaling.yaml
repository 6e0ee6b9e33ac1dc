# It needs the Prometheus operator, and an adapter that offers torchberry_queued as a pods' metric.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: torchberry-gateway
spec:
  selector:
    matchLabels: {app: torchberry-gateway}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: torchberry, key: metrics-key}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: torchberry-models
spec:
  selector:
    matchLabels: {app: torchberry-models}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: torchberry, key: metrics-key}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: torchberry-models
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: torchberry-models}
  minReplicas: 2
  maxReplicas: 4 # as many as backends.toml lists
  metrics:
    - type: Pods
      pods:
        metric: {name: torchberry_queued}
        target: {type: AverageValue, averageValue: "4"}
    # A full batch has an empty queue too. This keeps the pods that it needs.
    - type: Pods
      pods:
        metric: {name: torchberry_running}
        target: {type: AverageValue, averageValue: "48"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: torchberry-gateway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: torchberry-gateway}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}

# It needs the Prometheus operator, and an adapter that offers torchberry_queued as a pods' metric.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: torchberry
spec:
  selector:
    matchLabels: {app: torchberry}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: torchberry, key: metrics-key}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: torchberry
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: torchberry}
  minReplicas: 2
  maxReplicas: 10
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

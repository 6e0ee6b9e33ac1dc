# It needs an implementation of the Gateway API, such as Envoy Gateway. No affinity is needed.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: torchberry
spec:
  gatewayClassName: eg # your cluster's: kubectl get gatewayclass
  listeners:
    - name: https
      protocol: HTTPS
      port: 443
      hostname: llm.example.com
      tls:
        certificateRefs: [{name: torchberry-tls}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: torchberry
spec:
  parentRefs: [{name: torchberry}]
  rules:
    - backendRefs: [{name: torchberry, port: 8000}]
      # A stream lasts as long as its answer, and some proxies cut a request after 15 seconds.
      timeouts: {request: 0s}

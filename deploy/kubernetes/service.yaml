# Generation keys, soft prompts and limits live in one pod, so each caller must keep to one.
apiVersion: v1
kind: Service
metadata:
  name: torchberry
spec:
  selector: {app: torchberry}
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# An ingress goes to pods directly, and so needs its own affinity. These annotations are nginx's.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: torchberry
  annotations:
    nginx.ingress.kubernetes.io/upstream-hash-by: $remote_addr
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 4m
spec:
  ingressClassName: nginx
  tls:
    - hosts: [llm.example.com]
      secretName: torchberry-tls
  rules:
    - host: llm.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: torchberry, port: {name: http}}

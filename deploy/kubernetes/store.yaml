# It holds prompts and answers, in memory alone. Gateways serve on while it is down.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: torchberry-store
spec:
  replicas: 1
  strategy: {type: Recreate} # two at once would split the gateways between them
  selector:
    matchLabels: {app: torchberry-store}
  template:
    metadata:
      labels: {app: torchberry-store}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:8
          command: [valkey-server, --save, "", --requirepass, $(PASSWORD)]
          args: [--maxmemory, 1gb, --maxmemory-policy, volatile-lru]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: torchberry, key: store-password}
          ports:
            - {name: store, containerPort: 6379}
          resources:
            requests: {cpu: 250m, memory: 1536Mi}
            limits: {memory: 1536Mi}
          readinessProbe:
            tcpSocket: {port: store}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: torchberry-store
spec:
  selector: {app: torchberry-store}
  ports:
    - {name: store, port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: torchberry-store
spec:
  podSelector:
    matchLabels: {app: torchberry-store}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: torchberry-gateway}

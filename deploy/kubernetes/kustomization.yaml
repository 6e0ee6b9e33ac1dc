apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaling.yaml
images:
  - name: torchberry
    newName: registry.example/torchberry # where you have pushed deploy/Dockerfile's image
    newTag: 0.1.0

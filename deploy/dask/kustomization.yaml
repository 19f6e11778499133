apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../multi-node
  - scheduler.yaml
  - workers.yaml
  - network-policy.yaml
patches:
  - target: {kind: StatefulSet, name: dumpd}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --scheduler=tcp://dumpd-scheduler:8786
      - op: replace  # The workers mount it too.
        path: /spec/volumeClaimTemplates/0/spec/accessModes
        value: [ReadWriteMany]
images:  # The same as in ../multi-node.
  - {name: dumpd, newName: dumpd, newTag: 0.1.0}

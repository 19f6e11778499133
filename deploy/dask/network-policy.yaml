# Dask runs the code of whoever reaches it, and dumpd's token does not guard it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dumpd-dask
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [dumpd-scheduler, dumpd-worker]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app, operator: In, values: [dumpd, dumpd-scheduler, dumpd-worker]}

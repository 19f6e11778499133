apiVersion: apps/v1
kind: Deployment
metadata:
  name: dumpd-worker
spec:
  replicas: 2  # Each uses one core.
  selector:
    matchLabels: {app: dumpd-worker}
  template:
    metadata:
      labels: {app: dumpd-worker}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: worker
          image: dumpd
          command: [dask, worker]
          args:
            - tcp://dumpd-scheduler:8786
            - --host=$(POD_IP)
            - --nthreads=1
            - --no-nanny  # Kubernetes restarts it.
            - --memory-limit=0  # Dask would count mapped files, which the kernel can drop, and pause.
            - --no-dashboard
            - --dashboard-address=127.0.0.1:8787
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: TMPDIR, value: /scratch}
            - {name: OMP_NUM_THREADS, value: "1"}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "1", memory: 4Gi}  # It holds one pair of tensors at a time.
          securityContext:
            runAsUser: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: dumps, mountPath: /dumps, readOnly: true}  # The same path as in the controller.
            - {name: scratch, mountPath: /scratch}
      volumes:
        - name: dumps
          persistentVolumeClaim: {claimName: dumps-dumpd-0, readOnly: true}
        - name: scratch
          emptyDir: {sizeLimit: 256Mi}

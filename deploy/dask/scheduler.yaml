apiVersion: v1
kind: Service
metadata:
  name: dumpd-scheduler
spec:
  selector: {app: dumpd-scheduler}
  ports:
    - {name: dask, port: 8786, targetPort: 8786}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dumpd-scheduler
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two at once would split the workers.
  selector:
    matchLabels: {app: dumpd-scheduler}
  template:
    metadata:
      labels: {app: dumpd-scheduler}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        fsGroup: 10001
      containers:
        - name: scheduler
          image: dumpd
          command: [dask, scheduler]
          args:
            - --host=$(POD_IP)
            - --port=8786
            - --no-dashboard
            - --dashboard-address=127.0.0.1:8787  # Dask serves HTTP even without a dashboard.
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: TMPDIR, value: /scratch}
          ports:
            - {name: dask, containerPort: 8786}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {cpu: "1", memory: 2Gi}
          securityContext:
            runAsUser: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /scratch}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: 256Mi}

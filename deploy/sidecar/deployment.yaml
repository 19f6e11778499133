apiVersion: apps/v1
kind: Deployment
metadata:
  name: canary
spec:
  selector:
    matchLabels: {app: canary}
  template:
    metadata:
      labels: {app: canary}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        # Captures are private to their owner and group, and both containers write them.
        fsGroup: 10001
      initContainers:
        - name: dumpd
          image: dumpd
          restartPolicy: Always  # Makes it a native sidecar.
          args:
            - serve
            - --dir=/dumps
            - --host=0.0.0.0
            - --agent-host=127.0.0.1
            - --quota=8Gi
            - --retention=1d
            - --log-format=json
          env:
            - {name: DUMPD_TOKEN_FILE, value: /secrets/dumpd/token}
          ports:
            - {name: dumpd, containerPort: 7460}
          # Liveness only. A startup probe would hold back the server, and a readiness probe would take it out of
          # its Service whenever dumpd's volume is full.
          livenessProbe:
            httpGet: {path: /healthz, port: dumpd}
            initialDelaySeconds: 20
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 256Mi, ephemeral-storage: 28Gi}
            limits: {cpu: "2", memory: 4Gi}  # Comparisons run in this container.
          securityContext:
            runAsUser: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: dumps, mountPath: /dumps}
            - {name: dumpd-token, mountPath: /secrets/dumpd, readOnly: true}
      containers:
        - name: server  # Yours, with these variables and mounts.
          image: model-server
          env:
            - {name: DUMPD_JOB, value: canary}
            - {name: DUMPD_DIR, value: /dumps}
            - {name: DUMPD_TOKEN_FILE, value: /secrets/dumpd/token}
            - {name: DUMPD_MAX_BYTES, value: 1Gi}
          resources:  # Add DUMPD_QUEUE_BYTES (256Mi) for each rank to what your model needs.
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            runAsUser: 10002
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: dumps, mountPath: /dumps}
            - {name: dumpd-token, mountPath: /secrets/dumpd, readOnly: true}
      volumes:
        # Going over this evicts the pod. It is more than twice --quota, and DUMPD_MAX_BYTES for each of 8 ranks.
        - name: dumps
          emptyDir: {sizeLimit: 28Gi}
        - name: dumpd-token
          secret: {secretName: dumpd-token, defaultMode: 0440}

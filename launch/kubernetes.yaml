apiVersion: v1
kind: Service
metadata:
  name: kimi
  labels:
    app.kubernetes.io/name: jaxfill
    app.kubernetes.io/instance: kimi
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: jaxfill
    app.kubernetes.io/instance: kimi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: kimi
  labels:
    app.kubernetes.io/name: jaxfill
    app.kubernetes.io/instance: kimi
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: Ignore
      onExitCodes:
        operator: In
        values:
        - 143
    - action: FailJob
      onExitCodes:
        operator: In
        values:
        - 1
        - 2
  template:
    metadata:
      labels:
        app.kubernetes.io/name: jaxfill
        app.kubernetes.io/instance: kimi
    spec:
      restartPolicy: Never
      subdomain: kimi
      terminationGracePeriodSeconds: 60
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
      containers:
      - name: jaxfill
        image: registry.example.com/jaxfill
        command:
        - python
        args:
        - "-m"
        - jaxfill
        - study
        - --model=moonshotai/Kimi-K2-Thinking
        - --mesh=expert=16
        - --dtype=bfloat16
        - --out=study
        workingDir: "/data"
        env:
        - name: XDG_CACHE_HOME
          value: "/data/.cache"
        - name: JAXFILL_COORDINATOR
          value: "kimi-0.kimi:20000"
        - name: JAXFILL_PROCESSES
          value: "2"
        - name: JAXFILL_PROCESS
          valueFrom:
            fieldRef:
              fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"
        envFrom:
        - secretRef:
            name: jaxfill-keys
        resources:
          requests:
            cpu: 64
            memory: "1T"
          limits:
            nvidia.com/gpu: 8
        volumeMounts:
        - name: volume-0
          mountPath: "/data"
        - name: shm
          mountPath: "/dev/shm"
      volumes:
      - name: volume-0
        persistentVolumeClaim:
          claimName: jaxfill-data
      - name: shm
        emptyDir:
          medium: Memory

apiVersion: batch/v1
kind: Job
metadata:
  name: llama
spec:
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: trainer
          image: your-trainer
          command: [torchrun, --standalone, --nproc-per-node=8, train.py]
          env:
            - { name: PYTHONPATH, value: /run/mfud/client }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }

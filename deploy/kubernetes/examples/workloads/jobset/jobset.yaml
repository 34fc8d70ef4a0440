apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: llama
spec:
  replicatedJobs:
    - name: workers
      template:
        spec:
          parallelism: 4
          completions: 4
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              containers:
                - name: trainer
                  image: your-trainer
                  command:
                    - torchrun
                    - --nnodes=4
                    - --nproc-per-node=8
                    - --rdzv-backend=c10d
                    - --rdzv-endpoint=llama-workers-0-0.llama:29500
                    - train.py
                  env:
                    - { name: PYTHONPATH, value: /run/mfud/client }

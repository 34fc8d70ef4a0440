apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: llama
  # Without a Master, add the label `mfud-skip: master`; without Workers, `mfud-skip: worker`.
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: pytorch
              image: your-trainer
              command: [torchrun, train.py]
              env:
                - { name: PYTHONPATH, value: /run/mfud/client }
    Worker:
      replicas: 3
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: pytorch
              image: your-trainer
              command: [torchrun, train.py]
              env:
                - { name: PYTHONPATH, value: /run/mfud/client }

apiVersion: v2
name: mfud
description: Model FLOPs Utilization for every training pod of a namespace, with its rules and dashboards
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"

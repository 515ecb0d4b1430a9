apiVersion: v2
name: despina
description: An inference server for Triton model repositories
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.23.0-0" # for autoscaling/v2

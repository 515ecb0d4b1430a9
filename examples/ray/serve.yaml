# From the project's root: serve run examples/ray/serve.yaml
http_options:
  host: 127.0.0.1 # 0.0.0.0 for other machines
  port: 8000

grpc_options:
  port: 8001 # Ray opens it on all interfaces
  grpc_servicer_functions:
    - despina.deploy.ray.add_grpc_servicer

applications:
  - name: models
    route_prefix: /
    import_path: despina.deploy.ray:build
    args:
      model_repository: examples/quickstart # on a cluster, a path or URL that every node can read
      flags: [--max-queue-seconds=30]
      num_cpus: 1
      num_gpus: 0
      min_replicas: 1
      max_replicas: 4
      target_queue_depth: 16

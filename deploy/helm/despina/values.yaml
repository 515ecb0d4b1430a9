image:
  repository: despina # no image is published: build the Dockerfile, and name your registry here
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One of the two. Neither is needed if extraArgs has --hub, --llm or --model-repository.
repository:
  url: "" # s3://, gs:// or as://
  volume: {} # any volume source, such as {persistentVolumeClaim: {claimName: models, readOnly: true}}
  subPath: "" # the repository's folder in that volume

extraArgs: [] # flags of `despina serve`
env: []

# These name Secrets that exist: a value given to Helm would be stored with the release.
apiKey:
  secretName: ""
  secretKey: api-key
credentials:
  envSecretName: "" # each key becomes a variable: AWS_ACCESS_KEY_ID, AZURE_STORAGE_KEY, HF_TOKEN, ...
  googleSecretName: "" # a service account's key file
  googleSecretKey: key.json
tls:
  secretName: "" # of the type kubernetes.io/tls; for HTTP and gRPC
serviceAccountName: "" # for a cloud's workload identity

replicas: 1 # without autoscaling
gpus: 0 # for each pod
gpuResource: nvidia.com/gpu
# The server sizes its thread pools and its budget for requests by the limits, or by the node if there is none.
resources:
  requests: {cpu: "1", memory: 2Gi}
  limits: {memory: 2Gi}
# The volume at /tmp: downloaded models, unpacked environments and caches.
temporaryVolume: {} # an emptyDir

# The ports open before the models load, so only readiness waits for the models, and it may wait for any time.
probes:
  startup: {periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
  liveness: {periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
  readiness: {periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 2}
  httpHeaders: [] # only if --http-restricted-api covers `health`
progressDeadlineSeconds: 1800 # when a rollout whose models still load is reported as failed
# A new pod is ready before an old one goes. Without a spare GPU for it, swap the two numbers.
strategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}

drain:
  preStopSeconds: 5 # for traffic to move away before SIGTERM
  exitTimeoutSeconds: 30 # --exit-timeout-secs

service:
  type: ClusterIP
  httpPort: 8000
  grpcPort: 8001
  sessionAffinity: None
  annotations: {}

autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  metric: nv_inference_pending_request_count # as the Prometheus adapter offers it
  targetQueuedRequests: 4 # in each pod, over all its models
  behavior: {}

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {} # those that your Prometheus selects monitors by

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

podLabels: {}
podAnnotations: {}
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
extraVolumes: []
extraVolumeMounts: []

apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: despina
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8002"
  # None is selected automatically, so that applying this moves no service off the runtime that it has.
  supportedModelFormats:
    - {name: triton, version: "2", autoSelect: false}
    - {name: onnx, version: "1", autoSelect: false}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: despina:0.1.0 # no image is published: build the Dockerfile, and name your registry here
      command: [despina, serve]
      args:
        - --model-repository=/mnt/models
        - --http-port=8080
        - --grpc-port=9000
        - --metrics-port=8002
        - --exit-timeout-secs=25 # within a pod's default grace period of 30 s
      # The port opens before the models load, so a check of the port alone would send traffic too early.
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 2
      # A command, since Knative moves an HTTP liveness probe to the serving port, which may be gRPC's.
      livenessProbe:
        exec:
          command:
            - python
            - -ISc
            - |
              import http.client, sys
              connection = http.client.HTTPConnection("127.0.0.1:8080", timeout=4)
              connection.request("GET", "/v2/health/live")
              sys.exit(connection.getresponse().status != 200)
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: tmp
      emptyDir: {}

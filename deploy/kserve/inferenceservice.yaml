apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: quickstart
spec:
  predictor:
    model:
      runtime: despina
      modelFormat: {name: triton}
      protocolVersion: v2
      storageUri: s3://my-bucket/quickstart # a whole repository: MODEL/VERSION/FILE
      args: [--max-queue-seconds=1] # added to the runtime's

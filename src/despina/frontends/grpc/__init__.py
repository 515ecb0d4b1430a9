"""KServe v2 over gRPC, with health checks and reflection."""

"""HTTP/1.1, HTTP/2 and gRPC framing: bytes and calls, nothing about models."""

"""The protocol's protobuf messages."""

"""The settings of an engine's ports."""

from dataclasses import dataclass, field
from pathlib import Path

from despina.core.limits import DEFAULT_MAX_INPUT_BYTES
from despina.engine.inference.access_rules import PortAccess
from despina.transport.rules import ConnectionRules
from despina.transport.tls import TlsFiles


@dataclass(frozen=True)
class Address:
    """Where one port listens, and whether with TLS."""

    host: str
    port: int  # 0 for any that is free
    reuse_port: bool = False
    tls: TlsFiles | None = None


@dataclass(frozen=True)
class SageMakerOptions:
    """The settings of the SageMaker port."""

    root: Path  # /opt/ml
    default_model: str
    inference_type: str  # infer, generate or generate_stream
    ping_mode: str  # ready or live


@dataclass(frozen=True)
class VertexOptions:
    """The settings of the Vertex AI port."""

    predict_route: str
    health_route: str
    default_model: str


@dataclass(frozen=True)
class EndpointOptions:
    """Which ports to open (None for one that is off), and the limits and access rules for their clients."""

    http: Address | None
    grpc: Address | None
    metrics: Address | None
    max_input_bytes: int = DEFAULT_MAX_INPUT_BYTES
    compress_grpc_responses: bool = False
    rules: ConnectionRules = field(default_factory=ConnectionRules)
    api_key: str = field(default="", repr=False)
    http_access: PortAccess = field(default_factory=PortAccess)
    grpc_access: PortAccess = field(default_factory=PortAccess)
    openai: Address | None = None
    sagemaker: tuple[Address, SageMakerOptions] | None = None
    vertex: tuple[Address, VertexOptions] | None = None
    io_workers: int = 0  # processes for the connections of HTTP and gRPC

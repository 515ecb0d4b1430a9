"""Compile the .proto files into the descriptor set that `despina.schema` loads. Needs grpcio-tools."""

import argparse
from pathlib import Path

from grpc_tools import protoc

SCHEMA = Path(__file__).resolve().parent.parent / "src" / "despina" / "schema"
PROTOS = SCHEMA / "protos"


def build(output: Path) -> int:
    sources = sorted(path.relative_to(PROTOS).as_posix() for path in PROTOS.rglob("*.proto"))
    # --include_imports also puts each file after those it imports, the order in which a pool takes them.
    arguments = ["protoc", f"--proto_path={PROTOS}", "--include_imports", f"--descriptor_set_out={output}"]
    return int(protoc.main([*arguments, *sources]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=SCHEMA / "descriptors.binpb")
    raise SystemExit(build(parser.parse_args().output))

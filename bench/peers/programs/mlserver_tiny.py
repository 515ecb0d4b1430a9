"""`tiny` on MLServer, with uvloop, httptools and orjson, and no access log, metrics or gzip."""

import json
import os
import sys
from pathlib import Path

import flags
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class Tiny(MLModel):
    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        x = NumpyCodec.decode_input(payload.inputs[0])
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("Y", x * 2)])


if __name__ == "__main__":
    given = flags.parse()
    server = {
        "host": flags.LOOPBACK,
        "http_port": given.http_port,
        "grpc_port": given.grpc_port,
        "parallel_workers": given.settings.pop("parallel_workers"),
        "debug": False,
        "gzip_enabled": False,
        "metrics_endpoint": None,
    }
    Path("settings.json").write_text(json.dumps(server))
    model = {"name": "tiny", "implementation": "mlserver_tiny.Tiny", **given.settings}
    Path("model-settings.json").write_text(json.dumps(model))
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    command = Path(sys.executable).with_name("mlserver")
    os.execv(command, [command, "start", "."])

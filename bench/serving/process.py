"""A running server: its start, its stop, and what its whole process tree uses."""

import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from bench.errors import BenchError
from bench.models import ModelFolder, lay_out_repository
from bench.serving.servers import API_KEY, LOOPBACK, ServerSpec

READY_TIMEOUT_S = 60
READY_POLL_S = 0.005
READY_POLL_SHARE = 0.003
REQUEST_TIMEOUT_S = 10
STOP_TIMEOUT_S = 15
LOG_LINES_SHOWN = 30


class RunningServer:
    """A server process on free loopback ports, with its CPU and memory readings. `serving` starts and stops it."""

    def __init__(self, server: ServerSpec, repository: Path, log: Path) -> None:
        self.http_port, self.grpc_port, metrics_port = _free_ports(3)
        self.log = log
        self._ready_path = server.ready_path
        self._key_header = {"authorization": f"Bearer {API_KEY}"} if server.requires_api_key else {}
        self.metrics_address = f"{LOOPBACK}:{metrics_port}"
        self.http_address = f"{LOOPBACK}:{self.http_port}"
        self.grpc_address = f"{LOOPBACK}:{self.grpc_port}"
        triton_flags = [
            f"--model-repository={repository}",
            f"--http-port={self.http_port}",
            f"--grpc-port={self.grpc_port}",
            f"--metrics-port={metrics_port}",
        ]
        command = [*server.command, *([server.port_flag, str(self.http_port)] if server.port_flag else triton_flags)]
        with log.open("wb") as output:
            self._started_at = time.perf_counter()
            self._process = subprocess.Popen(
                command, env=server.environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self._root = psutil.Process(self._process.pid)
        self.seconds_to_ready = float("nan")

    def wait_until_ready(self, models: Sequence[ModelFolder]) -> None:
        timeout_s = READY_TIMEOUT_S + sum(model.load_timeout_s for model in models)
        while not self._is_ready(models):
            if self._process.poll() is not None:
                raise BenchError(f"exited with status {self._process.returncode} before it was ready")
            if (waited_s := time.perf_counter() - self._started_at) > timeout_s:
                raise BenchError(f"not ready after {timeout_s} s")
            # Polling backs off, since frequent requests would slow a long start.
            time.sleep(max(READY_POLL_S, waited_s * READY_POLL_SHARE))
        self.seconds_to_ready = time.perf_counter() - self._started_at

    def request(
        self,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float = REQUEST_TIMEOUT_S,
    ) -> tuple[bytes, http.client.HTTPMessage]:
        """Sends a GET, or a POST if there is a body, and returns the body and headers. Any status but 200 fails."""
        response, content = self.exchange(path, body, {**self._key_header, **(headers or {})}, timeout_s)
        if response.status != 200:
            raise BenchError(f"{path}: status {response.status}, {content[:500]!r}")
        return content, response.headers

    def check_api_key_is_required(self) -> None:
        response, _ = self.exchange("/v2", None, {}, REQUEST_TIMEOUT_S)
        if response.status != 401:
            raise BenchError(f"it was given an API key, but answers a request without one with {response.status}")

    def get_json(self, path: str) -> Any:
        return json.loads(self.request(path)[0])

    def version(self) -> str:
        return str(self.get_json("/v2")["version"])

    def cpu_seconds(self) -> float:
        """Returns the CPU time of the whole process tree, ended children included."""
        times = (process.cpu_times() for process in self._tree())
        return sum(t.user + t.system + t.children_user + t.children_system for t in times)

    def own_cpu_seconds(self) -> float:
        """Returns the CPU time of the server's main process, without its workers."""
        times = self._root.cpu_times()
        return times.user + times.system

    def pss_bytes(self) -> int:
        return sum(process.memory_full_info().pss for process in self._tree())

    def pids(self) -> list[int]:
        """Returns the ids of the whole process tree, the main process first."""
        return [process.pid for process in self._tree()]

    def stop(self) -> None:
        tree = self._tree() if self._process.poll() is None else []
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_TIMEOUT_S)
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()

    def exchange(
        self, path: str, body: bytes | None, headers: Mapping[str, str], timeout_s: float
    ) -> tuple[http.client.HTTPResponse, bytes]:
        """Returns the response and its body, whatever the status."""
        with closing(http.client.HTTPConnection(LOOPBACK, self.http_port, timeout=timeout_s)) as connection:
            try:
                connection.request("GET" if body is None else "POST", path, body, headers)
                response = connection.getresponse()
                return response, response.read()
            except (OSError, http.client.HTTPException) as error:
                raise BenchError(f"{path}: {error!r}") from error

    def _tree(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]

    def _is_ready(self, models: Sequence[ModelFolder]) -> bool:
        try:
            if self._ready_path:
                self.request(self._ready_path)
                return True
            self.request("/v2/health/ready")
            for model in models:
                self.request(f"/v2/models/{model.name}/ready")
            socket.create_connection((LOOPBACK, self.grpc_port), REQUEST_TIMEOUT_S).close()
        except (BenchError, OSError):
            return False
        return True


@contextmanager
def serving(
    server: ServerSpec, models: Sequence[ModelFolder], worker_group: bool = False, are_loaded: bool = True
) -> Iterator[RunningServer]:
    """Serves a fresh repository of `models` during the block. A failure inside is reported with the server's log.

    Without `are_loaded`, the block begins once the server is ready, and nothing has asked about any model.
    """
    with tempfile.TemporaryDirectory(prefix="despina-bench-") as folder:
        repository, log = Path(folder, "models"), Path(folder, "server.log")
        lay_out_repository(models, repository, worker_group)
        repository.mkdir(exist_ok=True)  # also for a server whose flags name all its models
        running = RunningServer(server, repository, log)
        try:
            running.wait_until_ready(models if are_loaded else ())
            if server.requires_api_key:
                running.check_api_key_is_required()
            yield running
        except (BenchError, psutil.Error) as error:
            log_tail = log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
            raise BenchError("\n".join([f"{server.name}: {error}", "", "Its log ends with:", *log_tail])) from error
        finally:
            running.stop()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]

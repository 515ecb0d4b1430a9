"""The little of a kubelet that it takes to run a pod's description as a process."""

import contextlib
import http.client
import os
import re
import ssl
import subprocess
import sys
from pathlib import Path

from tests.support.server import Server, wait_for


class Pod(Server):
    """Runs the container's own command, arguments and variables, but on loopback and free ports.

    `volumes` has a folder for each volume that is not an emptyDir, by its claim's or Secret's name, and for each path
    that the platform fills. `secrets` has the Secrets that become variables.
    """

    def __init__(self, folder, spec, volumes, secrets):
        (self.container,) = spec["containers"]
        self._mounts = {path: place for path, place in volumes.items() if path.startswith("/")}
        sources = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            match sources[mount["name"]]:
                case {"emptyDir": _}:
                    (place := folder / mount["name"]).mkdir()
                case {"persistentVolumeClaim": {"claimName": name}} | {"secret": {"secretName": name}}:
                    place = volumes[name]
                case other:
                    raise AssertionError(f"no stand-in for {other}")
            self._mounts[mount["mountPath"]] = place / mount.get("subPath", "")

        environment = {"PATH": os.defpath, "TMPDIR": self._outside("/tmp"), "PYTHONDONTWRITEBYTECODE": "1"}
        for source in self.container.get("envFrom", []):
            environment |= secrets[source["secretRef"]["name"]]
        for variable in self.container.get("env", []):
            if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
                environment[variable["name"]] = secrets[reference["name"]][reference["key"]]
            else:
                environment[variable["name"]] = self._outside(variable["value"])

        arguments = [self._outside(argument) for argument in self.container["args"]]
        command = [sys.executable, "-m", *self.container["command"], *arguments]
        super().__init__(folder / "log", command=command, env=environment, cwd=folder)

    def _outside(self, text):
        """An argument or a value, with its path in the container turned into ours. It has to be on a volume."""
        flag, slash, rest = text.partition("/")
        if not slash:
            return text
        path = Path(slash + rest)
        (mount,) = filter(path.is_relative_to, self._mounts)
        return f"{flag}{self._mounts[mount] / path.relative_to(mount)}"

    def wait_until_listening(self):
        wait_for(lambda: "live but not ready" in self.log or self.process.poll() is not None, "the ports to open")
        assert self.process.poll() is None, self.log
        found = dict(re.findall(r"(HTTP|gRPC|metrics)[^,:]* on ([^\s,]+)", self.log))
        self.http_address, self.grpc_address, self.metrics_address = found["HTTP"], found["gRPC"], found["metrics"]
        return self

    def address(self, port):
        """Returns the address of the listener that stands for a container's port, by number or by name."""
        names = {each["name"]: each["containerPort"] for each in self.container.get("ports", [])}
        listeners = dict(re.findall(r"--(\w+)-port=(\d+)", " ".join(self.container["args"])))
        (listener,) = (name for name, number in listeners.items() if int(number) == names.get(port, port))
        return getattr(self, f"{listener}_address")

    def passes(self, probe):
        if "exec" in self.container[f"{probe}Probe"]:
            program, *arguments = self.container[f"{probe}Probe"]["exec"]["command"]
            assert program == "python"
            arguments = [re.sub(r"127\.0\.0\.1:(\d+)", lambda port: self.address(int(port[1])), a) for a in arguments]
            return subprocess.run([sys.executable, *arguments], capture_output=True, check=False).returncode == 0
        action = self.container[f"{probe}Probe"]["httpGet"]
        address = self.address(action["port"])
        if action.get("scheme") == "HTTPS":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # as the kubelet does
            connection = http.client.HTTPSConnection(address, timeout=60, context=context)
        else:
            connection = http.client.HTTPConnection(address, timeout=60)
        with contextlib.closing(connection):
            headers = {header["name"]: header["value"] for header in action.get("httpHeaders", [])}
            connection.request("GET", action["path"], headers=headers)
            with connection.getresponse() as response:
                return 200 <= response.status < 400

"""examples/rag from end to end, by the commands of its README."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.frameworks.llm.tiny_models import require_download
from tests.support.installing import CHECKOUT, require
from tests.support.server import Server, wait_for

README = (CHECKOUT / "examples/rag/README.md").read_text()

# The first run downloads 600 MB of weights.
pytestmark = pytest.mark.timeout(900)


def test_the_readmes_commands_print_what_it_shows(tmp_path):
    require("espeak-ng")
    flags = shlex.split(re.search(r"^despina serve (.*?)```", README, re.MULTILINE | re.DOTALL)[1].replace("\\\n", ""))
    for model in flags[1::2]:
        require_download(model)
    (tmp_path / "examples").symlink_to(CHECKOUT / "examples")
    exchanges = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", README, re.MULTILINE)
    assert len(exchanges) == 3

    server = Server(tmp_path / "log", *flags, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    try:
        wait_for(lambda: " serving after " in server.log or server.process.poll() is not None, seconds=600)
        server.wait_until_serving()
        for line, shown in exchanges:
            command = shlex.split(line)
            if command[0] == "python":
                command = [sys.executable, *command[1:], "--url", server.http_address]
            assert subprocess.check_output(command, cwd=tmp_path, text=True) == shown
    finally:
        assert server.stop() == 0, server.log

"""The examples that open the how-to pages, and those of some sections, give the answers that the pages show.

These are the pages whose examples need no ML framework and install nothing.
"""

import re
import shlex
import subprocess

import pytest

from tests.support.installing import CHECKOUT

HOW_TO = CHECKOUT / "docs/how-to"
PAGES = ["batching", "bls", "cache", "custom-metrics", "ensembles", "repository-agents", "sequences", "streaming"]
SECTIONS = [("batching", "Padding"), ("ensembles", "Branching")]

# A file is a code block after a line such as "`models/a/config.pbtxt` and `models/b/config.pbtxt`:".
FILE = re.compile(r"^(`models/[^\n]+`):\n\n```\w*\n(.*?)^```", re.MULTILINE | re.DOTALL)


def code_block(text, language):
    return text.partition(f"```{language}\n")[2].partition("```")[0]


def shell(command, folder):
    return subprocess.run(command, shell=True, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize(("page", "section"), [(page, None) for page in PAGES] + SECTIONS)
def test_the_opening_example(page, section, serve, tmp_path):
    text = (HOW_TO / f"{page}.md").read_text()
    opening = (text.partition(f"\n## {section}\n")[2] if section else text).partition("\n## ")[0]
    for names, content in FILE.findall(opening):
        for name in re.findall("`([^`]+)`", names):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
    setup, _, flags = code_block(opening, "sh").partition("despina serve --model-repository models")
    shell(setup, tmp_path)
    server = serve(tmp_path / "models", *shlex.split(flags))

    exchanges = re.split(r"^\$ ", code_block(opening, "console"), flags=re.MULTILINE)[1:]
    assert exchanges
    for exchange in exchanges:
        command, _, shown = exchange.partition("\n")
        command = command.replace("localhost:8000", server.http_address)
        command = command.replace("localhost:8002", server.metrics_address)
        assert shell(command, tmp_path).strip() == shown.strip()

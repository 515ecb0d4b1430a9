"""An `async def execute` keeps its tasks running and overlaps its streams, in both servers."""

import json

import pytest

from tests.e2e.python_backend.async_models import FOUR_STREAMS, LEAVE_A_TASK, write_async_models
from tests.support.server import wait_for


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    write_async_models(repository := tmp_path_factory.mktemp("models"))
    return repository


@pytest.fixture(params=["despina", "triton"])
def client(request):
    return request.getfixturevalue(request.param)


def run(client, code):
    body = {"inputs": [{"name": "CODE", "datatype": "BYTES", "shape": [1], "data": [code]}]}
    return json.loads(client.post_infer("caller", body)["outputs"][0]["data"][0])


def test_a_task_runs_and_calls_between_requests(client, tmp_path):
    run(client, LEAVE_A_TASK.replace("FOLDER", str(tmp_path)))
    (tmp_path / "go").touch()
    wait_for((tmp_path / "done").exists)
    assert (tmp_path / "done").read_text() == "1.0"


def test_streams_that_are_read_with_a_plain_for_overlap(client):
    assert run(client, FOUR_STREAMS) == [[4]] * 4

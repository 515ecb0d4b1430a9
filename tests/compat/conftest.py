"""A client of each server, on the test module's `repository`."""

import contextlib
import inspect

import pytest

from tests.compat import harness


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a test once more if Triton crashed in it, as 2.51 now and then does when a load follows a reload."""
    try:
        return (yield)
    except Exception:
        if not harness.restart_crashed_tritons():
            raise
    pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters})
    return True


@pytest.fixture(scope="module")
def triton(repository, tmp_path_factory):
    log_file = tmp_path_factory.mktemp("triton") / "log"
    with harness.triton(repository, log_file) as addresses, contextlib.closing(harness.Client(*addresses)) as client:
        yield client


@pytest.fixture(scope="module")
def despina(repository, serve_for_module):
    server = serve_for_module(repository)
    with contextlib.closing(harness.Client(server.http_address, server.grpc_address, server.metrics_address)) as client:
        yield client

import pytest

from tests.integrations.compiled_backends.models import PROBE, compile_backend


@pytest.fixture(scope="session")
def backends(tmp_path_factory):
    """A folder for --backend-directory, with probe.cc's library."""
    folder = tmp_path_factory.mktemp("backends")
    compile_backend(PROBE, folder / "probe/libtriton_probe.so")
    return folder

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.integrations.sdk.compiling import SOURCES, compile_with
from tests.support.installing import CHECKOUT, require, run

EXAMPLES = CHECKOUT / "examples"
SANITIZE = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer")


def despina_sdk(*arguments, **variables):
    command = [sys.executable, "-m", "despina", "sdk", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


@pytest.fixture(scope="module")
def sanitized_sdk(sdk, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    result = despina_sdk(folder, "--no-java", CFLAGS=shlex.join(SANITIZE))
    if "cannot find" in result.stderr and "san" in result.stderr:
        pytest.skip("the compiler has no AddressSanitizer")
    assert result.returncode == 0, result.stderr
    return folder


def run_sanitized(*command):
    """The interpreter is never finalized, so only what the library or the program has allocated counts as a leak."""
    options = "malloc_context_size=2:detect_stack_use_after_return=1:symbolize=0"  # naming Python's frames takes long
    variables = {"ASAN_OPTIONS": options, "LSAN_OPTIONS": "exitcode=0"}
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=100)
    assert result.returncode == 0, result.stderr[-5000:]
    allocators = re.findall(r"#1 \S+ +\((.*)\+0x", result.stderr)
    assert [each for each in allocators if each.endswith(("libdespina.so", str(command[0])))] == []
    return result.stdout


@pytest.fixture(scope="module")
def scenarios(sdk, tmp_path_factory):
    return compile_with(sdk, SOURCES / "scenarios.c", tmp_path_factory.mktemp("c") / "scenarios", "-O1")


@pytest.fixture(scope="module")
def sanitized_scenarios(sanitized_sdk, tmp_path_factory):
    return compile_with(sanitized_sdk, SOURCES / "scenarios.c", tmp_path_factory.mktemp("c") / "scenarios", *SANITIZE)


def test_the_c_example_runs(sdk, tmp_path):
    program = compile_with(sdk, EXAMPLES / "embedding" / "normalize.c", tmp_path / "normalize", "-std=c99", "-pedantic")
    assert run(program, EXAMPLES / "quickstart", env={}) == "UNIT_VECTOR: 0.6 0.8\n"


def test_the_cpp_example_runs_under_address_sanitizer(sanitized_sdk, tmp_path):
    source = EXAMPLES / "embedding" / "words.cc"
    program = compile_with(sanitized_sdk, source, tmp_path / "words", "-std=c++17", "-Wextra", "-pedantic", *SANITIZE)
    assert run_sanitized(program, EXAMPLES / "token_stream" / "models").split() == ["one", "word", "at", "a", "time"]


def test_a_leak_would_be_noticed(sanitized_sdk, tmp_path):
    source = tmp_path / "leak.c"
    source.write_text(
        '#include "despina.h"\nint main(void) { for (int i = 0; i < 9; i++) TRITONSERVER_ErrorNew(0, ""); }'
    )
    with pytest.raises(AssertionError, match="libdespina"):
        run_sanitized(compile_with(sanitized_sdk, source, tmp_path / "leak", *SANITIZE))


@pytest.mark.parametrize(
    ("scenario", "isolation"),
    [
        ("mistakes", "process"),
        ("administration", "thread"),
        ("callbacks", "process"),
        ("streams", "process"),
        ("streams", "thread"),
        ("threads", "process"),
        ("large", "process"),
        ("large", "thread"),
    ],
)
def test_a_scenario_holds_under_address_sanitizer(sanitized_scenarios, repository, scenario, isolation):
    run_sanitized(sanitized_scenarios, scenario, repository, f"--isolation={isolation}", "--exit-timeout-secs=0")


def test_a_large_input_is_not_copied(scenarios, repository):
    assert float(run(scenarios, "large", repository, "--isolation=thread")) < 0.1


def test_memory_stays_flat_over_100_000_calls(scenarios, repository):
    assert int(run(scenarios, "flat", repository, "--isolation=thread")) < 1500  # KiB: 16 bytes a call would be more


def test_the_library_exports_what_its_headers_declare_and_nothing_else(sdk):
    require("nm")
    exported = re.findall(r" T (\w+)", run("nm", "--dynamic", "--defined-only", sdk / "lib" / "libdespina.so"))
    headers = "".join(path.read_text() for path in (sdk / "include").rglob("*.h") if "backend" not in path.name)
    assert set(exported) - {"_init", "_fini"} == set(re.findall(r"^TRITONSERVER_DECLSPEC .*?(\w+)\(", headers, re.M))


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        ([], {"CC": "no-such-cc"}, "there is no C compiler 'no-such-cc'"),
        ([], {"CFLAGS": "--no-such-option"}, "this command failed"),
        (["--jna", "absent.jar"], {"CFLAGS": "-O0"}, "absent.jar is not a file|there is no javac"),
    ],
)
def test_a_build_that_fails_says_why(sdk, tmp_path, arguments, variables, words):
    result = despina_sdk(tmp_path, *arguments, **variables)
    assert result.returncode == 1
    assert re.match(f"despina: ({words})", result.stderr)


def test_a_python_without_despina_is_an_error_and_no_crash(sdk, tmp_path):
    program = compile_with(sdk, EXAMPLES / "embedding" / "normalize.c", tmp_path / "normalize")
    (tmp_path / "despina.py").write_text("raise ImportError('broken')")
    result = subprocess.run([program, "."], capture_output=True, text=True, env={"PYTHONPATH": tmp_path})
    assert result.returncode == 1
    assert "cannot import Despina: ImportError('broken')" in result.stderr

"""Triton's flags, with its spellings and defaults."""

import re
from pathlib import Path

import pytest

from despina.core.limits import MAX_MESSAGE_BYTES
from despina.core.log import LogSettings
from despina.engine.options import LocalCacheOptions, RedisOptions
from despina.flags.ignored import NO_EFFECT
from despina.flags.serve import parse_or_exit
from despina.frontends.endpoint_options import Address
from tests.support.installing import CHECKOUT

MANUAL = (CHECKOUT / "docs/reference/flags.md").read_text()

# The flags in `tritonserver --help` of Triton 2.51, and those that later releases add, by a value that they take.
TRITON = {
    "1": """exit-timeout-secs log-verbose repository-poll-secs model-load-thread-count model-load-retry-count
        http-port http-thread-count grpc-port grpc-infer-allocation-pool-size grpc-keepalive-time
        grpc-keepalive-timeout grpc-http2-max-pings-without-data grpc-http2-min-recv-ping-interval-without-data
        grpc-http2-max-ping-strikes grpc-max-connection-age grpc-max-connection-age-grace sagemaker-port
        sagemaker-thread-count vertex-ai-port vertex-ai-thread-count metrics-port metrics-interval-ms
        pinned-memory-pool-byte-size min-supported-compute-capability buffer-manager-thread-count
        response-cache-byte-size trace-rate trace-log-frequency http-max-input-size grpc-infer-thread-count
        grpc-max-response-pool-size""",
    "-1": "trace-count",
    "true": """log-info log-warning log-error exit-on-error strict-readiness model-namespacing enable-peer-access
        allow-http reuse-http-port allow-grpc reuse-grpc-port grpc-use-ssl grpc-use-ssl-mutual
        grpc-keepalive-permit-without-calls allow-sagemaker allow-vertex-ai allow-metrics allow-gpu-metrics
        allow-cpu-metrics strict-model-config allow-client-shm""",
    "name": """id log-file model-store model-repository model-config-name http-header-forward-pattern
        grpc-header-forward-pattern grpc-server-cert grpc-server-key grpc-root-cert vertex-ai-default-model
        backend-directory repoagent-directory cache-directory trace-file""",
    "127.0.0.1": "http-address grpc-address metrics-address",
    "health:key=value": "http-restricted-api grpc-restricted-protocol",
    "name,key=value": "host-policy",
    "rate=1": "trace-config",
    "summary_latencies=true": "metrics-config",
    "local,size=1024": "cache-config",
    "0:1": "cuda-memory-pool-byte-size cuda-virtual-address-size model-load-gpu-limit rate-limit-resource",
    "default-max-batch-size=8": "backend-config",
    "ISO8601": "log-format",
    "none": "model-control-mode grpc-infer-response-compression-level",
    "9000-9100": "sagemaker-safe-port-range",
    "execution_count": "rate-limit",
    "TIMESTAMPS": "trace-level",
}
VALUES = {flag: value for value, flags in TRITON.items() for flag in flags.split()}
# These need a companion, or are old spellings that say so. They are tested with their features.
NOT_ALONE = {
    *(f"grpc-{name}" for name in ("use-ssl", "use-ssl-mutual", "root-cert", "server-cert", "server-key")),
    *(f"trace-{name}" for name in ("count", "file", "level", "log-frequency", "rate")),
    "grpc-max-connection-age-grace",
    "allow-vertex-ai",
}


def options(*flags):
    return parse_or_exit(["--model-repository=models", *flags])


@pytest.fixture
def refusal(capsys):
    def refuse(*flags):
        with pytest.raises(SystemExit, match="2"):
            parse_or_exit(flags)
        return capsys.readouterr().err

    return refuse


@pytest.mark.parametrize("flag", sorted(VALUES.keys() - NOT_ALONE))
def test_each_of_tritons_flags_works_or_gets_one_warning(flag):
    parsed = options("--rate-limit=execution_count", f"--{flag}", VALUES[flag])
    assert parsed == options("--rate-limit=execution_count", f"--{flag}={VALUES[flag]}")
    assert parsed.warnings == ((f"--{flag} has no effect: {NO_EFFECT[flag]}",) if flag in NO_EFFECT else ())


@pytest.mark.parametrize("flag", ["--grpc-use-ssl=0", "--allow-sagemaker=FALSE", "--rate-limit=off"])
def test_turning_off_what_we_lack_needs_no_warning(flag):
    assert options(flag) == options()


def test_the_defaults_are_tritons():
    parsed = options()
    engine, endpoints = parsed.engine, parsed.endpoints
    assert [endpoints.http, endpoints.grpc, endpoints.metrics] == [Address("0.0.0.0", 8000 + n) for n in range(3)]
    assert (endpoints.max_input_bytes, endpoints.compress_grpc_responses) == (64 * 2**20, False)
    assert (parsed.exit_on_error, engine.exit_timeout_seconds, parsed.warnings) == (True, 30, ())
    assert (engine.server_id, engine.strict_readiness, engine.startup_models) == ("triton", True, None)
    assert (engine.parallel_loads, engine.load_retries, engine.config.auto_complete) == (4, 0, True)
    assert engine.log == LogSettings(verbose=0, info=True, warning=True, error=True, format="default", file="")


@pytest.mark.parametrize(("words", "value"), [("true True ON 1", True), ("false FALSE Off 0", False)])
def test_booleans_take_tritons_words_in_any_case(words, value):
    assert {options("--exit-on-error", word).exit_on_error for word in words.split()} == {value}


def test_a_unique_beginning_stands_for_a_flag():
    assert parse_or_exit(["--model-repo", "models", "--disable-auto", "--log-verb=1"]) == options(
        "--strict-model-config=true", "--log-verbose=true"
    )


def test_repositories_add_up_under_both_spellings():
    assert options("--model-store=b", "--model-repository=c").engine.repositories == tuple(map(Path, ["models", *"bc"]))


def test_metrics_follow_the_http_address_unless_given_their_own():
    assert options("--http-address=::1").endpoints.metrics == Address("::1", 8002)
    assert options("--http-address=::1", "--metrics-address=127.0.0.1").endpoints.metrics == Address("127.0.0.1", 8002)


def test_explicit_mode_names_the_models_to_load():
    def loaded(*names):
        return options("--model-control-mode=EXPLICIT", *(f"--load-model={n}" for n in names)).engine.startup_models

    assert (loaded(), loaded("a", "b"), loaded("*")) == (set(), {"a", "b"}, None)


@pytest.mark.parametrize(
    ("setting", "works"),
    [
        ("onnxruntime,enable_mem_pattern=0", True),
        ("onnxruntime,session.intra_op.allow_spinning=0", True),
        ("onnxruntime,INFERENCE_MODE=false", False),
        ("intra_op_thread_count=2", True),
        ("INFERENCE_MODE=false", True),
        ("NUM_STREAMS=2", True),
        ("version-compatible=true", True),
        ("key_of_a_plug_in=1", True),
        ("python,intra_op_thread_count=2", False),
        ("python,shm-default-byte-size=1024", False),
        ("tensorflow,default-max-batch-size=8", True),
        ("tensorflow,gpu-memory-fraction=0.5", True),
        ("tensorflow,version=2", False),
        ("dali,default-max-batch-size=8", False),
    ],
)
def test_a_backend_setting_gets_a_warning_only_if_nothing_reads_it(setting, works):
    assert len(options(f"--backend-config={setting}").warnings) == (not works)


def test_a_setting_gets_no_warning_if_a_plug_in_has_the_name_of_an_unsupported_backend(tmp_path, monkeypatch):
    (info := tmp_path / "dali_backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: dali-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[despina.backends]\ndali = dali_backend:Backend\n")
    assert options("--backend-config=dali,version=2").warnings
    monkeypatch.syspath_prepend(tmp_path)
    assert not options("--backend-config=dali,version=2").warnings


def test_the_local_cache_has_two_spellings_and_size_0_means_none():
    for spelling in ("--cache-config=local,size=", "--response-cache-byte-size="):
        assert [options(f"{spelling}{size}").engine.cache for size in (64, 0)] == [LocalCacheOptions(64), None]


def test_redis_settings_add_up_and_the_environment_has_the_last_word(monkeypatch):
    monkeypatch.setenv("TRITONCACHE_REDIS_PASSWORD", "secret")
    settings = "host=h port=1 password=other db=2 socket_timeout=0 pool_sise=3"
    parsed = options(*(f"--cache-config=redis,{setting}" for setting in settings.split()))
    assert parsed.engine.cache == RedisOptions("h", 1, password="secret", db=2)
    assert parsed.warnings == ("--cache-config: redis has no setting 'pool_sise' (did you mean 'pool_size'?)",)
    assert "secret" not in repr(parsed)


def test_resources_are_for_one_device_or_all_and_need_the_rate_limiter():
    parsed = options("--rate-limit-resource=R:4", "--rate-limit-resource=R:2:1")
    assert parsed.engine.rate_limit_resources == {("R", None): 4, ("R", 1): 2}
    assert parsed.warnings == ("--rate-limit-resource has no effect without --rate-limit=execution_count",)


def test_an_input_limit_above_ours_is_lowered_with_a_warning():
    parsed = options(f"--http-max-input-size={2**40}")
    assert parsed.endpoints.max_input_bytes == MAX_MESSAGE_BYTES
    assert parsed.warnings == (f"--http-max-input-size is lowered to {MAX_MESSAGE_BYTES}, the most for one request",)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--http-prot=1", "unknown flag '--http-prot' (did you mean '--http-port'?)"),
        ("--model=x", "ambiguous option"),
        ("stray", "unexpected argument 'stray'"),
        ("--allow-http", "--allow-http: expected one argument"),
        ("--allow-http=yes", "expected true or false, got 'yes'"),
        ("--http-port=65536", "expected a whole number from 0 to 65535"),
        ("--log-format=xml", "expected one of default, ISO8601"),
        ("--backend-config=python", "expected [BACKEND,]KEY=VALUE"),
        ("--cache-config=local", "expected CACHE,KEY=VALUE"),
        ("--cache-config=disk,size=1", "no cache 'disk'; choose from 'local', 'redis'"),
        ("--cache-config=local,size=1GB", "local,size: expected a whole number"),
        ("--cache-config=local,bytes=1", "local,size=N is required"),
        ("--cache-config=redis,port=1", "redis,host=HOST is required"),
        ("--cache-config=redis,host=h", "redis,port=N is required"),
        ("--cache-config=local,size=1 --cache-config=redis,host=h", "only one cache"),
        ("--cache-config=local,size=1 --response-cache-byte-size=1", "give only one of them"),
        ("--rate-limit-resource=R", "expected NAME:COUNT or NAME:COUNT:DEVICE"),
        ("--model-repository=", "expected a folder, got nothing"),
        ("--load-model=a", "--load-model needs --model-control-mode=explicit"),
        ("--model-control-mode=explicit --load-model=* --load-model=a", "must be the only --load-model"),
    ],
)
def test_a_wrong_flag_is_explained_in_two_lines(refusal, flags, message):
    first, second = refusal("--model-repository=models", *flags.split()).splitlines()
    assert message in first
    assert second == "See `despina serve --help`."


def test_a_repository_is_required(refusal):
    assert "--model-repository DIR is required" in refusal()


def documented(heading):
    """The flags in the first column of a section's table."""
    section = MANUAL.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return set(re.findall(r"`--([a-z0-9-]+)", " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))))


def test_the_manual_lists_the_flags_that_the_code_does(capsys):
    assert documented("Flags with no effect") == NO_EFFECT.keys()
    with pytest.raises(SystemExit, match="0"):
        parse_or_exit(["--help"])
    shown = set(re.findall(r"(?:^  |, )--([a-z0-9-]+)", capsys.readouterr().out, re.MULTILINE))
    assert documented("Flags that work") == shown - {"help"}

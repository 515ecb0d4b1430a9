"""The config `parameters` that are meant for the server, whatever the backend."""

WORKER_GROUP = "worker_group"
MAX_QUEUE_SECONDS = "max_queue_seconds"
MAX_EXECUTION_SECONDS = "max_execution_seconds"
GPU_ISOLATION = "gpu_isolation"
EXECUTION_ENV_PATH = "EXECUTION_ENV_PATH"
SPLIT_BATCHES = "split_batches"
PAD_INPUTS = "pad_inputs"
TRIM_OUTPUTS = "trim_outputs"
PAD_TO = "pad_to"
PAD_BATCH_TO = "pad_batch_to"
BRANCHING = "branching"
MAX_CONCURRENT_BATCHES = "max_concurrent_batches"
SHARE_WEIGHTS = "share_weights"
VERSION_WEIGHTS = "version_weights"
SHADOW_VERSION = "shadow_version"
SHADOW_TOLERANCE = "shadow_tolerance"
CHAT_TOKENIZER = "chat_tokenizer"
CHAT_TEMPLATE = "chat_template_file"

ROLLOUT_PARAMETERS = (VERSION_WEIGHTS, SHADOW_VERSION, SHADOW_TOLERANCE)
SERVER_PARAMETERS = (
    *(WORKER_GROUP, MAX_QUEUE_SECONDS, MAX_EXECUTION_SECONDS, GPU_ISOLATION, EXECUTION_ENV_PATH, SHARE_WEIGHTS),
    *(SPLIT_BATCHES, PAD_INPUTS, TRIM_OUTPUTS, PAD_TO, PAD_BATCH_TO, BRANCHING, MAX_CONCURRENT_BATCHES),
    *ROLLOUT_PARAMETERS,
    *(CHAT_TOKENIZER, CHAT_TEMPLATE),
)

SWITCHES = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}

MOST_CONCURRENT_BATCHES = 1024
_MOST_SECONDS = 1e6


def parse_seconds(text: str) -> float:
    """Parses a parameter's number of seconds. Raises ValueError unless it is from 0 to a million."""
    try:
        seconds = float(text)
    except ValueError:
        seconds = -1
    if not 0 <= seconds <= _MOST_SECONDS:
        raise ValueError(f"expected seconds from 0 (no limit) to {_MOST_SECONDS:.0f}, such as 0.5")
    return seconds


def parse_count(text: str, most: int) -> int:
    """Parses a parameter's whole number. Raises ValueError unless it is from 1 to `most`."""
    if not (text.strip().isdecimal() and len(text) < 100 and 1 <= int(text) <= most):
        raise ValueError(f"expected a whole number from 1 to {most}")
    return int(text)

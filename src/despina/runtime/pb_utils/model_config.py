"""A model's config: reading it, and completing it in `auto_complete_config`."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from despina.core import datatypes
from despina.core.errors import listing


class ModelConfig:
    """The config that `auto_complete_config` receives and adds to. Contradicting config.pbtxt raises ValueError."""

    def __init__(self, model_config: str | bytes) -> None:
        self._model_config: dict[str, Any] = json.loads(model_config)  # models reach for it by this name

    def as_dict(self) -> dict[str, Any]:
        return self._model_config

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def set_max_batch_size(self, max_batch_size: int) -> None:
        """Sets the largest batch that the model can take. It must be no less than config.pbtxt asks for."""
        configured = self._model_config.get("max_batch_size", 0)
        if configured > max_batch_size:
            raise ValueError(
                f"config.pbtxt has max_batch_size {configured}, but auto_complete_config allows only {max_batch_size}"
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        """Turns dynamic batching on. Raises ValueError if the config has another scheduler."""
        for other in ("sequence_batching", "ensemble_scheduling"):
            if other in self._model_config:
                raise ValueError(f"auto_complete_config asks for dynamic_batching, but config.pbtxt has {other}")
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: Mapping[str, Any]) -> None:
        """Adds or completes an input, from a dict with `name`, `data_type`, `dims` and, if wanted, `optional`."""
        self._add_tensor("input", input, ("optional",))

    def add_output(self, output: Mapping[str, Any]) -> None:
        """Adds or completes an output, from a dict with `name`, `data_type` and `dims`."""
        self._add_tensor("output", output, ())

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        """Sets whether the model is decoupled, from a dict such as `{"decoupled": True}`."""
        if unknown := set(transaction_policy_dict) - {"decoupled"}:
            raise ValueError(f"a transaction policy has only 'decoupled', got {listing(sorted(unknown))}")
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if policy.setdefault(key, value) != value:
                raise ValueError(f"config.pbtxt has {key}: {policy[key]}, but auto_complete_config gives {value}")

    def _add_tensor(self, role: str, tensor: Mapping[str, Any], optional_keys: tuple[str, ...]) -> None:
        required = ("name", "data_type", "dims")
        subject = f"{role} {tensor.get('name', '')!r}"
        if unknown := [key for key in tensor if key not in required + optional_keys]:
            raise ValueError(f"{subject} has {listing(unknown)}; only {listing(required + optional_keys)} can be set")
        if missing := [key for key in required if key not in tensor]:
            raise ValueError(f"{subject} lacks {listing(missing)}")
        # Triton reads these as protobuf's JSON: an enum in any case or by its number, and a lone item as a list.
        written, dims = tensor["data_type"], tensor["dims"]
        datatype = datatypes.BY_CONFIG_NAME.get(str(written).upper())
        if datatype is None and type(written) is int:
            datatype = datatypes.BY_CODE.get(written)
        if datatype is None:
            raise ValueError(
                f"{subject} has the data_type {tensor['data_type']!r}; use one of {listing(datatypes.BY_CONFIG_NAME)}"
            )
        sizes = [int(size) for size in (dims if isinstance(dims, Iterable) else [dims])]
        added = {**tensor, "data_type": datatype.config_name, "dims": sizes}
        tensors = self._model_config.setdefault(role, [])
        configured = _find_by_name(tensors, tensor["name"])
        if configured is None:
            tensors.append(added)
            return
        for key, value in added.items():
            # JSON cannot tell a field that config.pbtxt left out from one with its default value.
            if configured.get(key) not in (None, False, [], "TYPE_INVALID", value):
                raise ValueError(
                    f"{subject}: config.pbtxt has {key} {configured[key]}, but auto_complete_config gives {value}"
                )
        configured.update(added)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return _find_by_name(model_config.get("input", []), name)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return _find_by_name(model_config.get("output", []), name)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled", False))


def _find_by_name(tensors: list[dict[str, Any]], name: str) -> dict[str, Any] | None:
    return next((tensor for tensor in tensors if tensor["name"] == name), None)

"""Applies the option `hf_overrides` as if it were written in the model's config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from despina.backend import BackendError
from despina.core.errors import quote
from despina.core.spelling import spelling_hint

_ROPE = ("rope_parameters", "rope_scaling", "rope_theta")


def apply_hf_overrides(config: Any, source: Path, overrides: Mapping[str, Any]) -> Any:
    """Rebuilds the config from its file with the overrides, so that values derived from others follow too."""
    written = _merge_overrides(config, type(config).get_config_dict(source)[0], overrides)
    try:
        return type(config).from_dict(written)
    except Exception as error:  # each kind of config has checks of its own
        raise BackendError(f"transformers does not take these hf_overrides: {error}") from None


def _merge_overrides(config: Any, written: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns config.json's `written` values with the overrides, also in nested configs. Refuses unknown keys."""
    merged = dict(written)
    if getattr(config, "rope_parameters", None) and overrides.keys() & {*_ROPE}:
        merged = {key: value for key, value in merged.items() if key not in _ROPE}
        merged["rope_parameters"] = _merge_rope_parameters(config.rope_parameters, overrides)
        overrides = {key: value for key, value in overrides.items() if key not in _ROPE}
    for key, value in overrides.items():
        name = config.attribute_map.get(key, key)
        if name not in written and name not in vars(config):
            hint = spelling_hint(key, [*vars(config)]) or "; leave it out"
            raise BackendError(f"hf_overrides has {quote(key)}, which this model's config does not have{hint}")
        own = getattr(config, name, None)
        if name in ("architectures", "model_type") and value != own:
            raise BackendError(f"hf_overrides cannot change {name}; save the model as that kind")
        is_part = isinstance(own, transformers.PreTrainedConfig) and isinstance(value, dict)
        merged[name] = _merge_overrides(own, written.get(name) or {}, value) if is_part else value
    return merged


def _merge_rope_parameters(own: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the overridden rope_parameters, where transformers would drop either rope_scaling or rope_theta."""
    given = overrides.get("rope_parameters", overrides.get("rope_scaling", own)) or {}
    if not isinstance(given, dict):
        raise BackendError(f"in hf_overrides, rope_parameters and rope_scaling hold values by name, got {quote(given)}")
    if "rope_theta" in own:
        kept = {key: own[key] for key in ("rope_theta", "partial_rotary_factor") if key in own}
        return kept | given | {key: value for key, value in overrides.items() if key == "rope_theta"}
    if "rope_theta" in overrides or not given or not given.keys() <= own.keys():
        raise BackendError(f"in hf_overrides, this model needs rope_parameters by layer type: {', '.join(own)}")
    return {
        kind: _merge_rope_parameters(each, {"rope_parameters": given[kind]}) if kind in given else each
        for kind, each in own.items()
    }

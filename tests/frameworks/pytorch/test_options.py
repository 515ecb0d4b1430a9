"""PyTorch's settings that hold for a whole process."""

import torch

from despina.backend import Model
from despina.runtime.backends.pytorch.options import PyTorchOptions, warn_of_ineffective_parameters
from despina.tools.check.logged import logged_warnings


def test_deterministic_algorithms_are_turned_on(tmp_path):
    config = {"parameters": {"ENABLE_DETERMINISTIC_ALGORITHMS": {"string_value": "true"}}}
    terms = {"name": "m", "version": 1, "settings": {}, "cpus": 1, "instance_count": 1}
    model = Model(path=tmp_path, directory=tmp_path, config=config, **terms)
    try:
        with logged_warnings() as warnings:
            PyTorchOptions(model)
            warn_of_ineffective_parameters(model, is_script=True, is_source=False)
        assert torch.are_deterministic_algorithms_enabled() and not warnings
    finally:
        torch.use_deterministic_algorithms(False)

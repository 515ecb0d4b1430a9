"""Runs a TensorRT plan. The instances on a GPU share one engine, and so the weights.

This has not run on a GPU: it is tested against a stand-in for the `tensorrt` package.
"""

import threading
from typing import Any

from despina.backend import Backend, BackendError, Description, Instance, Model, Run, TensorInfo
from despina.core.config import InstanceGroup, block_from_json
from despina.core.errors import listing, quote
from despina.core.log import logger
from despina.core.parameters import SWITCHES
from despina.core.spelling import spelling_hint
from despina.runtime.backends.parameters import warn_of_unknown_parameter
from despina.runtime.backends.tensorrt.context import TensorRtContext
from despina.runtime.backends.tensorrt.library import capture_errors, import_tensorrt, join_errors, load_plugin
from despina.runtime.backends.tensorrt.plan import PlanTensor, TensorRtPlan
from despina.runtime.gpu import driver

_STRATEGY = "execution_context_allocation_strategy"
_STRATEGIES = ("STATIC", "ON_PROFILE_CHANGE")
_SETTINGS = ("plugins", "version-compatible")


class TensorRtBackend(Backend):
    """The `tensorrt` backend. It deserializes the plan once, and gives each instance an execution context."""

    takes_gpu_inputs = True
    keeps_state = False

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        assert model.gpu is not None
        self._device = model.gpu
        _warn_of_unknown_keys(model)
        strategy = model.parameters.get(_STRATEGY, "STATIC").strip()
        if strategy not in _STRATEGIES:
            raise BackendError(f"the parameter '{_STRATEGY}' is {quote(strategy)}; choose from {listing(_STRATEGIES)}")
        self._creation_lock = threading.Lock()
        self._contexts: list[TensorRtContext] = []
        with driver.current(self._device):  # TensorRT works on whichever device is current
            trt, log = import_tensorrt()
            for path in filter(None, map(str.strip, model.settings.get("plugins", "").split(";"))):
                load_plugin(path)
            self._strategy = getattr(trt.ExecutionContextAllocationStrategy, strategy)
            self._runtime, self._engine = _load_engine(trt, log, model)
            self._plan = TensorRtPlan(trt, self._engine)

    def describe(self) -> Description:
        plan, config = self._plan, self.model.typed_config
        tensors = (*plan.inputs, *plan.outputs)
        profiles = [profile for group in config.instance_group for profile in plan.profiles_of(group)]
        # A plan that was built for one row can be served in batches of one.
        rows = (-1, 1) if config.max_batch_size == 1 else (-1,)
        batches = all(each.shape and each.shape[0] in rows and not each.is_shape_tensor for each in tensors)

        def info(tensor: PlanTensor) -> TensorInfo:
            return TensorInfo(tensor.name, tensor.datatype, [-1, *tensor.shape[1:]] if batches else list(tensor.shape))

        max_batch_size = max(profile.max_batch_size for profile in profiles) if batches else 0
        return Description([*map(info, plan.inputs)], [*map(info, plan.outputs)], max_batch_size)

    def has_batch_rows(self, output: str) -> bool | None:
        """Returns False once a run has shown that the output's first dimension depends on values, and else None."""
        return False if any(output in context.sized_by_values for context in self._contexts) else None

    def create_instance(self, instance: Instance) -> Run:
        profiles = self._plan.profiles_of(block_from_json(InstanceGroup, instance.group))
        grouped = bool(instance.typed_config.worker_group)
        with self._creation_lock, driver.current(self._device), capture_errors() as errors:
            created = self._engine.create_execution_context(self._strategy)
            if created is None:
                fix = "if the GPU's memory is short, lower the count of instances"
                raise BackendError(f"TensorRT cannot create an execution context: {join_errors(errors)}; {fix}")
            self._contexts.append(context := TensorRtContext(created, self._plan, profiles, self._device, grouped))
            context.use_profile(profiles[0].index, errors)
        return context.run

    def close(self) -> None:
        with driver.current(self._device):  # each has to go before what made it
            while self._contexts:
                self._contexts.pop().close()
            self._engine = None
            self._runtime = None


def _load_engine(trt: Any, log: Any, model: Model) -> tuple[Any, Any]:
    """Deserializes the plan file. Returns TensorRT's runtime, which must outlive the engine, and the engine."""
    compatible = model.settings.get("version-compatible", "false").strip().lower()
    if compatible not in SWITCHES:
        raise BackendError(f"--backend-config sets version-compatible to {quote(compatible)}; write true or false")
    with capture_errors() as errors:
        try:
            runtime = trt.Runtime(log)
        except TypeError:  # how the binding reports a null pointer
            fix = "install the build of tensorrt for this driver's CUDA version, such as tensorrt-cu12"
            raise BackendError(f"TensorRT {trt.__version__} cannot start: {join_errors(errors)}; {fix}") from None
        runtime.engine_host_code_allowed = SWITCHES[compatible]
        engine = runtime.deserialize_cuda_engine(model.path.read_bytes())
        if engine is None:
            raise BackendError(
                f"TensorRT {trt.__version__} cannot load {model.path}: {join_errors(errors)}; build the plan with this "
                "version on this kind of GPU, or give what it needs with --backend-config=tensorrt,plugins=FILE "
                "or tensorrt,version-compatible=true"
            )
    return runtime, engine


def _warn_of_unknown_keys(model: Model) -> None:
    for key in model.parameters:
        if key != _STRATEGY:
            warn_of_unknown_parameter(key, [_STRATEGY], "TensorRT")
    for key in model.settings:
        if key not in (*_SETTINGS, "default-max-batch-size"):
            hint = spelling_hint(key, _SETTINGS)
            logger.warning("--backend-config: %s has no effect on TensorRT%s", quote(key), hint)

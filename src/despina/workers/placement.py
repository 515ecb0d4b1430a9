"""Which instances live in which worker, and which GPU each worker sees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from despina.core.config import ModelConfig
from despina.core.parameters import GPU_ISOLATION
from despina.core.system.gpus import Gpu
from despina.repository.backends.known import PYTHON
from despina.repository.backends.resolve import backend_of
from despina.runtime.backend import InstanceSpec

InstancesByMember = dict[int, tuple[InstanceSpec, ...]]  # by the position of their config


@dataclass(frozen=True)
class Placement:
    """The instances that one worker runs, and the CPUs and GPU that it gets."""

    instances: InstancesByMember
    cpus: int  # its share, for sizing thread pools
    pinned_to: Gpu | None = None  # the only GPU that it can use; None without isolation
    preload: tuple[str, ...] | None = None  # what its warm template imports; None if it needs a new interpreter

    @property
    def unnumbered_gpu(self) -> Gpu | None:
        """Its GPU, if CUDA can address that only in a process that sees no other, as with some MIG devices."""
        gpu = _gpu_of(self.instances)
        return gpu if gpu and gpu.ordinal is None else None


def place_instances(
    configs: Sequence[ModelConfig], cpus: int, gpus: Sequence[Gpu] = (), isolation: bool = True
) -> list[Placement]:
    """Divides the instances of one model version, or of all members of a worker group, among workers.

    A Python instance needs an interpreter of its own. A native model's instances on one device share one, and their
    weights. Instance n of each member of a group lives in copy n of the group, unless that has another GPU.
    """
    members = [list(_instance_specs(config, gpus)) for config in configs]
    is_python = [backend_of(config).is_python for config in configs]
    if is_python == [False]:
        devices = dict.fromkeys((spec.kind, spec.gpu) for spec in members[0])
        workers = [{0: tuple(spec for spec in members[0] if (spec.kind, spec.gpu) == device)} for device in devices]
    else:
        workers = _group_copies(members)
    # Copies beyond the last Python instance get only what overflows, so they take no share from the others.
    busy = max((len(specs) for specs, python in zip(members, is_python, strict=True) if python), default=len(workers))
    isolated = all(config.switch(GPU_ISOLATION, isolation) for config in configs)
    return [
        Placement(hosted, max(1, cpus // busy), _gpu_of(hosted) if isolated else None, _preload_for(configs, hosted))
        for hosted in workers
    ]


def _preload_for(configs: Sequence[ModelConfig], hosted: InstancesByMember) -> tuple[str, ...] | None:
    """Returns the backends that a worker's template imports, or None for a worker that may use a GPU."""
    if any(spec.kind != "CPU" for specs in hosted.values() for spec in specs):
        return None  # its CUDA context costs far more than an interpreter, and no fork can share one
    implementations = {backend_of(configs[position]).implementation for position in hosted}
    # A model.py may set a framework's variables before it imports it.
    return (PYTHON,) if PYTHON in implementations else tuple(sorted(implementations))


def _instance_specs(config: ModelConfig, gpus: Sequence[Gpu]) -> Iterator[InstanceSpec]:
    """Yields a config's instances: `count` for each GPU, with the GPUs in turn, so that a few requests use them all."""
    for position, group in enumerate(config.instance_group):
        kind = group.kind.removeprefix("KIND_")
        for index in range(group.count):
            for gpu in [gpus[id] for id in group.gpus] if kind == "GPU" else [None]:
                yield InstanceSpec(f"{group.name}_{index}", kind, group.passive, position, gpu)


def _group_copies(members: Sequence[Sequence[InstanceSpec]]) -> list[InstancesByMember]:
    """Puts each instance in the first worker that lacks its model and suits its device, preferring one on its GPU."""
    copies: list[InstancesByMember] = []
    for position, specs in enumerate(members):
        for spec in specs:
            fitting = [copy for copy in copies if position not in copy and _may_join(spec, copy)]
            on_its_gpu = [copy for copy in fitting if spec.gpu and _gpu_of(copy)]
            if not fitting:
                copies.append({})
            (on_its_gpu or fitting or copies[-1:])[0][position] = (spec,)
    return copies


def _may_join(spec: InstanceSpec, copy: InstancesByMember) -> bool:
    """Returns whether an instance can share a worker: KIND_MODEL has to see every GPU, and KIND_GPU only its own."""
    others = [other for specs in copy.values() for other in specs if other.kind != "CPU"]
    return spec.kind == "CPU" or all((other.kind, other.gpu) == (spec.kind, spec.gpu) for other in others)


def _gpu_of(hosted: InstancesByMember) -> Gpu | None:
    return next((spec.gpu for specs in hosted.values() for spec in specs if spec.gpu), None)

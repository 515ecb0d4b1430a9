"""Which instances live in which worker."""

from dataclasses import dataclass

from despina.runtime.backend import Config, InstanceSpec


@dataclass(frozen=True)
class Placement:
    """What one worker hosts."""

    instances: tuple[InstanceSpec, ...]
    cpus: int  # its share, for sizing thread pools


def place(config: Config, cpus: int) -> list[Placement]:
    """A Python instance needs an interpreter of its own. Native instances share one, and their weights."""
    instances = [
        InstanceSpec(f"{group['name']}_{index}", group["kind"].removeprefix("KIND_"), 0, group["passive"])
        for group in config["instance_group"]
        for index in range(group["count"])
    ]
    if config["backend"] == "python":
        return [Placement((instance,), max(1, cpus // len(instances))) for instance in instances]
    return [Placement(tuple(instances), cpus)]

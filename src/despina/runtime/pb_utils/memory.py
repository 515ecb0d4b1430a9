"""The memory in which a BLS call wants its outputs."""

import enum

from despina.runtime.pb_utils.arguments import INT64, to_integer, to_member


class MemoryType(enum.IntEnum):
    """Where a tensor lies: TRITONSERVER_MEMORY_GPU or TRITONSERVER_MEMORY_CPU."""

    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


class PreferredMemory:
    """The memory in which a BLS request wants its outputs: the CPU's, or that of one GPU."""

    def __init__(self, preferred_memory_type: MemoryType, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type = to_member("preferred_memory_type", preferred_memory_type, MemoryType)
        self.preferred_device_id = to_integer("preferred_device_id", preferred_device_id, INT64)

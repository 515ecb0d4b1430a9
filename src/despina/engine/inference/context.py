"""What a request carries beside its tensors and parameters: its permissions, its deadline, its trace."""

import enum
from typing import Any, Final

from despina.core.compilation import mypyc_attr
from despina.core.errors import ServingError


class Api(enum.Enum):
    """The groups of calls that can be restricted, by Triton's names."""

    HEALTH = "health"
    METADATA = "metadata"
    INFERENCE = "inference"
    SHARED_MEMORY = "shared-memory"
    MODEL_CONFIG = "model-config"
    MODEL_REPOSITORY = "model-repository"
    STATISTICS = "statistics"
    TRACE = "trace"
    LOGGING = "logging"


_NOTHING_DENIED: Final[dict[Api, ServingError]] = {}


@mypyc_attr(acyclic=True)
class RequestContext:
    """A caller's permissions, deadline and trace.

    Requests share one, as an ensemble's steps do, so it is never changed once a request has it.
    """

    __slots__ = (
        "deadline_ns",
        "denied",
        "forwarded",
        "hides_models",
        "ignores_queue_limit",
        "is_operator",
        "is_trusted",
        "max_queue_ns",
        "may_upload",
        "opened_during_drain",
        "trace",
        "trace_parent",
        "trace_state",
    )

    def __init__(
        self,
        *,
        deadline_ns: int = 0,
        max_queue_ns: int = 0,
        opened_during_drain: bool = False,
        may_upload: bool = False,
        ignores_queue_limit: bool = False,
        is_trusted: bool = False,
        trace: Any = None,
    ) -> None:
        self.deadline_ns = deadline_ns  # by the monotonic clock; 0 for none
        self.max_queue_ns = max_queue_ns  # of the ensemble that it is a step of
        self.opened_during_drain = opened_during_drain  # its connection was opened after the server began to stop
        self.may_upload = may_upload  # it may upload a model's files, whatever the flags say
        self.ignores_queue_limit = ignores_queue_limit  # no limit on its wait applies
        self.is_trusted = is_trusted  # it came by no port, so its parameters may have any name
        self.trace = trace  # of the request that it is a part of, if that is traced
        self.denied = _NOTHING_DENIED
        self.hides_models = False  # a failed look-up names no other model, and quotes no load error
        self.is_operator = False  # it has sent the secret of an operator's API, which mere clients do not need
        self.forwarded: dict[str, str] | None = None  # headers that become parameters
        self.trace_parent = self.trace_state = ""  # the W3C headers

    def with_trace(self, trace: Any) -> "RequestContext":
        copy = self.with_queue_limit(self.max_queue_ns)
        copy.trace = trace
        return copy

    def without_queue_limit(self) -> "RequestContext":
        if self is SHADOW_CONTEXT:  # which is told by its identity
            return self
        copy = self.with_queue_limit(0)
        copy.ignores_queue_limit = True
        return copy

    def with_queue_limit(self, max_queue_ns: int) -> "RequestContext":
        copy = RequestContext(
            deadline_ns=self.deadline_ns,
            max_queue_ns=max_queue_ns,
            opened_during_drain=self.opened_during_drain,
            may_upload=self.may_upload,
            ignores_queue_limit=self.ignores_queue_limit,
            is_trusted=self.is_trusted,
            trace=self.trace,
        )
        copy.denied, copy.hides_models, copy.forwarded = self.denied, self.hides_models, self.forwarded
        copy.is_operator = self.is_operator
        copy.trace_parent, copy.trace_state = self.trace_parent, self.trace_state
        return copy

    def require(self, api: Api) -> None:
        """Raises the access error if the caller may not use this group of calls."""
        if self.denied and api in self.denied:
            raise self.denied[api].detached()


TRUSTED_CONTEXT: Final = RequestContext(is_trusted=True)  # for a request from no port, such as a model's own
SHADOW_CONTEXT: Final = RequestContext(is_trusted=True)  # marks a copy for a shadow version, which nobody waits for

"""The first stage of every inference: check access, find the model, and validate the request against it."""

import contextlib
import re
from collections.abc import Callable
from time import monotonic_ns

from despina.core.errors import ServingError, shutting_down
from despina.core.memo import Memo
from despina.core.requests import RequestHeader
from despina.core.validation import TooManyRows
from despina.engine.explain.recorder import Recorder
from despina.engine.inference.context import Api
from despina.engine.inference.forwarding import ForwardedNames
from despina.engine.inference.redaction import redact_lookup
from despina.engine.inference.request import Infer, Request
from despina.engine.inference.validation import ANY_SIZE, ValidatedRequest, validate, wrong_size_error
from despina.engine.lifecycle.registry import NO_VERSION, ModelRegistry
from despina.engine.models.model import LoadedModel
from despina.engine.rollout.split import Rollout
from despina.engine.shared_memory.transfer import TransferManager
from despina.engine.stats.statistics import FailureReason
from despina.engine.tracing.tracer import Tracer


class Router:
    """Takes each request to the first stage of its model. `Engine.infer` is this class's `infer`.

    Finding the model and validating the header happen once for each RequestHeader, and the result is remembered until
    that model changes. Only access and the inputs' byte sizes are checked for every request.
    """

    def __init__(
        self,
        registry: ModelRegistry,
        recorder: Recorder,
        tracer: Tracer,
        read_regions: Infer,
        transfers: TransferManager | None,
    ) -> None:
        self._registry = registry
        self._recorder = recorder
        self._tracer = tracer
        self._read_regions = read_regions  # copies a request's inputs out of shared memory, and resubmits it
        self._transfers = transfers  # None unless clients may use shared memory
        self._validated: Memo[RequestHeader, ValidatedRequest] = Memo()
        self._forwarded_names: ForwardedNames | None = None
        self.generation = 0  # grows whenever a name may come to mean another model
        # In on-demand mode: takes a request whose model is not loaded, and passes it on to the callback once it is.
        self.park: Callable[[Request, Infer], bool] | None = None

    def infer(self, request: Request, resumed: bool = False) -> None:
        """Validates a request and submits it to its model. It is ended exactly once, perhaps before this returns.

        One that is `resumed` after a load on demand has passed the access rules, and taken its turn in its sequence.
        """
        request.arrival_ns = arrival_ns = monotonic_ns()
        if self._recorder.is_asleep:
            self._recorder.wake()
        context = request.context
        is_special = bool(context.denied) or context.opened_during_drain or self._forwarded_names is not None
        if is_special and request.header.namespace is None and not resumed and not self._apply_access_rules(request):
            return
        transfers = self._transfers
        if transfers and request.parameters.correlation_id and not resumed and transfers.keep_in_order(request):
            return
        validated = self._validated.get(request.header)
        if validated is None or self._continues_on_other_model(request, validated.model):
            validated = self._validate(request, resumed)
        if validated is None:
            return
        model, sizes = validated.model, validated.sizes
        position = 0
        for buffer in request.buffers:  # `zip` would cost more than the check
            if len(buffer) != sizes[position] != ANY_SIZE:
                error = wrong_size_error(request.header, validated, position, len(buffer))
                model.responder.fail(request, error, FailureReason.OTHER)
                return
            position += 1
        assert position == len(sizes), "a front end has left out an input's bytes"
        if request.began_ns:
            model.timings.receiving_ns += arrival_ns - request.began_ns
        request.work_header = validated.work_header
        request.scheduling = scheduling = validated.scheduling
        parameters = request.parameters
        if parameters.priority or parameters.timeout_us:
            request.scheduling = model.policy.scheduling_params(
                scheduling.rows, scheduling.shape_key, parameters.priority, parameters.timeout_us, scheduling.extents
            )
        if validated.make_copy is not None:
            request = validated.make_copy(request)
        if model.is_traced or context.trace:
            self._tracer.submit(model, request)
        else:
            validated.first_stage.submit(request)

    def forward_headers(self, *patterns: re.Pattern[str] | None) -> None:
        """Reserves the parameter names that these patterns match for forwarded headers, on every port."""
        for pattern in patterns:
            if pattern is not None:
                names = self._forwarded_names = self._forwarded_names or ForwardedNames()
                names.add(pattern)

    def count_late_sending(self, header: RequestHeader, duration_ns: int) -> None:
        """Counts the time that a front end spent writing a response after `succeed` had returned."""
        if validated := self._validated.get(header):
            validated.model.timings.late_sending_ns += duration_ns

    def has_route(self, header: RequestHeader) -> bool:
        """Returns whether this header is remembered as valid. May be called from any thread."""
        return header in self._validated

    def is_sequence_open(self, header: RequestHeader, id: int | str) -> bool:
        """Returns whether any load of the header's model would continue this sequence. It does not check access."""
        with contextlib.suppress(ServingError):
            return bool(self._models_holding_sequence(header, id))
        return False

    def forget_routes(self, name: str) -> None:
        """Forgets the routes to the models of one name."""
        for header in [header for header in self._validated if header.model_name == name]:
            del self._validated[header]
        self.generation += 1

    def _resume(self, request: Request) -> None:
        self.infer(request, True)

    def _apply_access_rules(self, request: Request) -> bool:
        """Applies a client's access rules and forwarded headers. Returns False if it has failed the request."""
        context = request.context
        error = context.denied.get(Api.INFERENCE) if context.denied else None
        if not error and context.opened_during_drain and not request.parameters.continues_sequence:
            error = shutting_down()
        if error:
            request.fail(error)
            return False
        if self._forwarded_names is not None and not context.is_trusted:
            request.parameters = self._forwarded_names.merge(request.parameters, context.forwarded)
        return True

    def _continues_on_other_model(self, request: Request, model: LoadedModel) -> bool:
        """Returns whether the request continues a sequence that only another version or load of `model` holds."""
        parameters = request.parameters
        if not parameters.continues_sequence or model.holds_sequence(parameters.correlation_id):
            return False
        return self.is_sequence_open(request.header, parameters.correlation_id)

    def _validate(self, request: Request, resumed: bool) -> ValidatedRequest | None:
        """Finds the model and validates the header. Returns None if the request has failed or gone elsewhere."""
        header = request.header
        if header.regions:
            self._read_regions(request)
            return None
        try:
            model, is_lasting = self._model_for(request)
        except ServingError as error:
            park = self.park
            if park is None or resumed or not park(request, self._resume):
                request.fail(redact_lookup(error, request.context, header.model_name, header.model_version))
            return None
        try:
            if rollout := self._rollout_for(header, model):
                model = rollout.choose(request.parameters)
                return rollout.validate(header, model)
            validated = validate(header, model)
        except ServingError as error:
            if isinstance(error, TooManyRows):
                model.timings.count_oversized(error.rows)
            model.responder.fail(request, error, FailureReason.OTHER)
            return None
        return self._validated.remember(header, validated, len(validated.work_header)) if is_lasting else validated

    def _model_for(self, request: Request) -> tuple[LoadedModel, bool]:
        """Returns the request's model, and whether that choice holds for every request with its header.

        A sequence stays with the model that it began on, which may be one that the name no longer means.
        """
        header, parameters = request.header, request.parameters
        bound = header.step_model if header.step_model and not header.step_model.is_stopping else None
        id = parameters.correlation_id
        holders = self._models_holding_sequence(header, id) if parameters.continues_sequence else []
        try:
            model = bound or self._registry.find(header.model_name, header.model_version, header.namespace)
        except ServingError:
            if not holders:
                raise
            return holders[0], False
        return (holders[0], False) if holders and model not in holders else (model, True)

    def _models_holding_sequence(self, header: RequestHeader, id: int | str) -> list[LoadedModel]:
        running = self._registry.find_running(header.model_name, header.model_version, header.namespace)
        return [model for model in running if model.holds_sequence(id)]

    def _rollout_for(self, header: RequestHeader, model: LoadedModel) -> Rollout | None:
        """Returns the rollout that decides on a request which has been routed to `model`, if one does."""
        record = self._registry.get(model.name, model.namespace) if header.model_version in NO_VERSION else None
        if record is None or record.rollout is None or record.versions.get(model.version) is not model:
            return None
        return record.rollout if model.version in record.rollout.weights else None

"""The response cache: a stage that answers a request which has been answered before."""

import asyncio
import hashlib
import os
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from time import monotonic_ns

from despina.core.errors import ServingError
from despina.core.ipc import wire
from despina.core.log import logger
from despina.core.memo import Memo
from despina.core.requests import NO_PARAMETERS, Buffers, RequestHeader, ResponseHeader
from despina.engine.background import INLINE_BYTES, spawn, start_task
from despina.engine.cache.callees import ANY_ABSENT, Callee, CallGraph
from despina.engine.cache.keys import header_digest, model_digest, request_key
from despina.engine.cache.local_store import CacheEntry, LocalStore, entry_size
from despina.engine.cache.redis_store import RedisStore
from despina.engine.inference.request import Request, RequestProxy, Stage, cancelled_error, delivery_error
from despina.engine.lifecycle.registry import ModelRegistry
from despina.engine.models.model import LoadedModel
from despina.engine.options import EngineOptions, RedisOptions
from despina.engine.stats.statistics import FailureReason
from despina.repository.archives import NAMESPACE_PREFIX


class ResponseCache:
    """The server's one response cache. It owns the store, and makes a stage for each cached model."""

    def __init__(self, options: EngineOptions, registry: ModelRegistry) -> None:
        self.calls = CallGraph(registry)
        self._tokens: weakref.WeakKeyDictionary[LoadedModel, bytes] = weakref.WeakKeyDictionary()
        self._digests: weakref.WeakKeyDictionary[LoadedModel, asyncio.Task[bytes]] = weakref.WeakKeyDictionary()
        self._store: LocalStore | RedisStore | None = None
        if isinstance(options.cache, RedisOptions):
            self._store = RedisStore(options.cache)
        elif options.cache:
            self._store = LocalStore(options.cache.size)

    @property
    def local(self) -> LocalStore | None:
        return self._store if isinstance(self._store, LocalStore) else None

    async def start(self) -> None:
        if isinstance(self._store, RedisStore):
            await self._store.start()

    async def wait_until_hashed(self) -> None:
        """Returns once the files of the models that have loaded are hashed."""
        await asyncio.gather(*self._digests.values())

    def close(self) -> None:
        if isinstance(self._store, RedisStore):
            self._store.close()

    def make_stage(self, model: LoadedModel, next_stage: Stage) -> Stage:
        """Returns a cache stage that leads to `next_stage`, or `next_stage` itself if the model is not cached."""
        config = model.definition.config
        if not config.is_cached:
            return next_stage
        if self._store is None or model.decoupled:  # an ensemble is decoupled by its steps, whatever its config says
            why = "on a model that streams" if self._store else "without --cache-config, such as local,size=104857600"
            logger.warning("model '%s': response_cache has no effect %s", model.name, why)
            return next_stage
        model.statistics.has_cache = True
        digest = self._digest_task(model) if isinstance(self._store, RedisStore) else self._token(model)
        return _CacheStage(model, next_stage, self._store, digest, _CalleeTracker(self, model), config.is_ensemble)

    def digests_of(self, links: list[Callee]) -> list[str] | None:
        """Returns a digest that identifies each callee's load, or None if some still need `hash_all`."""
        digests = []
        for link in links:
            if link.model is None:
                names = self.calls.served_names() if (link.name, link.version) == ANY_ABSENT else None
                digests.append(hashlib.sha256(wire.dump_json(names)).hexdigest() if names else "")
            elif self.local:
                digests.append(self._token(link.model).hex())
            elif (task := self._digest_task(link.model)).done():
                digests.append(task.result().hex())
        return digests if len(digests) == len(links) else None

    async def hash_all(self, links: list[Callee]) -> None:
        for task in [self._digest_task(link.model) for link in links if link.model]:
            await task

    def _token(self, model: LoadedModel) -> bytes:
        """Returns a random identity for this load of the model. That suffices for entries that end with the process."""
        return self._tokens.get(model) or self._tokens.setdefault(model, os.urandom(32))

    def _digest_task(self, model: LoadedModel) -> asyncio.Task[bytes]:
        if model not in self._digests:
            self._digests[model] = asyncio.create_task(self._hash_model(model))
        return self._digests[model]

    async def _hash_model(self, model: LoadedModel) -> bytes:
        """Returns the hash of a model's config, files and steps, or a random one if its files have changed."""
        snapshot = model.snapshot
        try:
            arguments = model.definition.config.json, snapshot.draft.path, model.version, snapshot.read_at
            digests = [await asyncio.to_thread(model_digest, *arguments)]
            # A callee is hashed long after its load, and a file may have gone since.
            files = model.assignments[0].files if model.assignments else None
            if files and not await asyncio.to_thread(files.are_intact_in, files.folder):
                raise OSError("its files have changed since it was loaded")
            digests += [await self._digest_task(step) for step in model.steps.values()]
        except OSError as error:
            logger.warning("model '%s' shares no cached responses with other servers: %s", model.name, error)
            return os.urandom(32)
        if model.namespace.startswith(NAMESPACE_PREFIX):  # the same files in another archive call other models
            digests.append(model.namespace.encode())
        return hashlib.sha256(b"".join(digests)).digest()


class _CalleeTracker:
    """Writes and checks the `callees` of one model's entries: a list of [caller, name, version, digest]."""

    def __init__(self, cache: ResponseCache, model: LoadedModel) -> None:
        self._cache, self._calls, self._model = cache, cache.calls, model
        self._encoded: tuple[tuple[int, int], bytes] = (-1, -1), b""  # with the state of the graph that it is for
        self._checked: Memo[bytes, int] = Memo()  # the generation in which each was current
        self._shared_out = (-1, -1), False  # likewise with the graph's state
        self.hashing: asyncio.Task[None] | None = None  # of callees, for an entry that waits to be stored

    def is_shared_out(self) -> bool:
        """Returns whether a rollout shares out a callee's requests. A hit would take them from one of its versions."""
        state = self._calls.generation, self._calls.callee_count
        if self._shared_out[0] != state:
            self._shared_out = state, self._calls.reaches_several_versions(self._model)
        return self._shared_out[1]

    def generation(self) -> int:
        """Returns the call graph's generation at a request's start, for `store`; -1 if nothing may be stored."""
        calls = self._calls
        is_known = self._encoded[0] == (calls.generation, calls.callee_count)
        return calls.generation if is_known or calls.callees_of(self._model) is not None else -1

    def store(self, generation: int, put: Callable[[bytes], None]) -> None:
        """Calls `put` with the callees, now or once they are hashed, unless one may have changed during the request."""
        state = self._calls.generation, self._calls.callee_count
        if self._encoded[0] != state:
            links = self._calls.callees_of(self._model)
            if links is None:
                return
            digests = self._cache.digests_of(links)
            if digests is None:
                self.hashing = start_task(self._store_later(links, generation, put), lambda error: None)
                return
            rows = [[*link[:3], digest] for link, digest in zip(links, digests, strict=True)]
            self._encoded = state, wire.dump_json(rows) if rows else b""
        if generation == state[0] or not self._encoded[1]:
            put(self._encoded[1])

    def are_current(self, encoded: bytes) -> bool:
        """Returns whether each callee's name still means the same load. False also until they are hashed."""
        calls = self._calls
        if self._checked.get(encoded) == calls.generation:
            return True
        if self._encoded == ((calls.generation, calls.callee_count), encoded):
            return True
        links, digests = self._decode(encoded)
        if self._cache.digests_of(links) != digests:
            return False
        calls.adopt(self._model, links)
        self._checked.remember(encoded, calls.generation, len(encoded))
        return True

    async def are_current_once_hashed(self, encoded: bytes) -> bool:
        if self.are_current(encoded):
            return True
        await self._cache.hash_all(self._decode(encoded)[0])
        return self.are_current(encoded)

    async def _store_later(self, links: list[Callee], generation: int, put: Callable[[bytes], None]) -> None:
        await self._cache.hash_all(links)
        self.store(generation, put)

    def _decode(self, encoded: bytes) -> tuple[list[Callee], list[str]]:
        rows = wire.load_json(encoded)
        return self._calls.resolve(self._model, (row[:3] for row in rows)), [row[3] for row in rows]


@dataclass(eq=False)
class _CacheStage:
    """One model's stage. It answers a hit, and passes a miss on to `next_stage`."""

    model: LoadedModel
    next_stage: Stage
    store: LocalStore | RedisStore
    digest: bytes | Awaitable[bytes]  # of the model
    callees: _CalleeTracker
    is_ensemble: bool
    headers: Memo[RequestHeader, bytes] = field(default_factory=Memo)

    def submit(self, request: Request) -> None:
        may_have_state = self.is_ensemble and request.parameters.correlation_id  # in a step
        if may_have_state or self.callees.is_shared_out():
            self.next_stage.submit(request)
            return
        began_ns = monotonic_ns()
        store, digest = self.store, self.digest
        is_small = sum(map(len, request.buffers)) <= INLINE_BYTES
        if is_small and isinstance(store, LocalStore) and isinstance(digest, bytes):
            key = request_key(self._header_digest(digest, request), request.buffers)
            self._answer_or_submit(request, key, store.get(key, self.callees.are_current), began_ns)
        else:
            request.on_cancel = self._cancel_lookup
            self.model.requests_in_stages += 1
            lookup = self._look_up(request, began_ns)
            spawn(lookup, lambda error: self.model.responder.fail(request, error, FailureReason.OTHER))

    async def _look_up(self, request: Request, began_ns: int) -> None:
        """Looks a request up in the background. It waits here, so no model can write to inputs being hashed."""
        try:
            key, entry = await self._find_key_and_entry(request)
        finally:
            self.model.requests_in_stages -= 1
        if not request.has_ended:
            self._answer_or_submit(request, key, entry, began_ns)

    async def _find_key_and_entry(self, request: Request) -> tuple[bytes, CacheEntry | None]:
        digest = self.digest if isinstance(self.digest, bytes) else await self.digest
        digest = self._header_digest(digest, request)
        if sum(map(len, request.buffers)) > INLINE_BYTES:
            key = await asyncio.to_thread(request_key, digest, request.buffers)
        else:
            key = request_key(digest, request.buffers)
        if isinstance(self.store, LocalStore):
            return key, self.store.get(key, self.callees.are_current)
        if self.callees.hashing:  # so that entries do not pile up behind it
            await self.callees.hashing
        entry = None if request.has_ended else await self.store.get(key)
        is_stale = entry and entry.callees and not await self.callees.are_current_once_hashed(entry.callees)
        return key, None if is_stale else entry

    def _header_digest(self, model_digest: bytes, request: Request) -> bytes:
        header, parameters = request.header, request.parameters
        if parameters is not NO_PARAMETERS:
            return header_digest(model_digest, header, parameters)[0]
        known = self.headers.get(header)
        return known or self.headers.remember(header, *header_digest(model_digest, header, parameters))

    def _answer_or_submit(self, request: Request, key: bytes, entry: CacheEntry | None, began_ns: int) -> None:
        lookup_ns = monotonic_ns() - began_ns
        if entry is None:
            self.next_stage.submit(_CacheMiss(request, self, key, lookup_ns))
            return
        request.buffers = []
        arrival_ns = request.arrival_ns
        try:
            request.succeed(entry.header, [*entry.buffers])
        except Exception as error:
            self.model.responder.fail(request, delivery_error(self.model.name, error), FailureReason.OTHER)
        else:
            self.model.statistics.count_cache_hit(arrival_ns, lookup_ns, monotonic_ns())

    def _cancel_lookup(self, request: Request) -> None:
        self.model.responder.fail(request, cancelled_error(), FailureReason.CANCELED)


class _CacheMiss(RequestProxy):
    """A request that missed the cache. It stores its response on the way back."""

    __slots__ = ("_generation", "_key", "_lookup_ns", "_stage")

    def __init__(self, original: Request, stage: _CacheStage, key: bytes, lookup_ns: int) -> None:
        super().__init__(original)
        self._stage = stage
        self._generation = stage.callees.generation()
        self._key = key  # empty once the answer has turned out to be a stream
        self._lookup_ns = lookup_ns

    def send(self, header: ResponseHeader, buffers: Buffers) -> None:
        self._key = b""
        super().send(header, buffers)

    def send_error(self, error: ServingError) -> None:
        self._key = b""
        super().send_error(error)

    def on_succeeded(self, header: ResponseHeader, buffers: Buffers) -> None:
        began_ns = monotonic_ns()
        store, key = self._stage.store, self._key
        size = entry_size(header, sum(map(len, buffers)))
        if key and size <= store.max_entry_size:
            # Copied first: the next step or the caller may write to these buffers.
            copies, tracker = tuple(map(bytes, buffers)), self._stage.callees
            tracker.store(self._generation, lambda callees: store.put(key, CacheEntry(header, copies, size, callees)))
        spent_ns = self._lookup_ns + monotonic_ns() - began_ns
        self.original.succeed(header, buffers)
        self._stage.model.statistics.count_cache_miss(spent_ns)

"""What a client does: each kind of request, and each way to give one up."""

import contextlib
import functools
import itertools
import random
import time
import traceback

import numpy as np

from tests.soak.grpc_client import Grpc, raw_call
from tests.soak.http_client import Http, connect, hang_up, infer_message
from tests.soak.ledger import GIVEN_UP, RIGHT, Ending, Request
from tests.soak.models import MODELS, fold

ARENA_ELEMENTS = 5000  # just too many to travel in a frame
# Up to 8 MB. They are few, so that the warm-up fills the server's memos of shapes, and later growth means more.
_LARGE_LENGTHS = np.geomspace(ARENA_ELEMENTS, 1_000_000, 24).astype(int).tolist()

_ONE_ANSWER = {
    "batched Python": ["batched"],
    "ONNX": ["native"],
    "BLS apart": ["relay", "veteran"],
    "BLS in a group": ["leader"],
    "BLS stream": ["reader"],
    "ensemble": ["pipeline"],
    "split": ["splitter"],
    "padded": ["padded"],
    "concurrent batches": ["waiter"],
    "branching": ["router"],
    "these combined": ["combined", "split_router"],
    "large tensor": ["large", "large", "native", "relay", "veteran", "leader", "pipeline"],
}
_sequence_ids = itertools.count(1)


class Client:
    def __init__(self, server, ledger, seed):
        self._server = server
        self._ledger = ledger
        self._random = random.Random(seed)
        self._values = np.random.default_rng(self._random.getrandbits(64))

    def run(self, is_done, with_faults):
        """Plays shuffled rounds of everything, until `is_done(rounds)`."""
        deck = [*TRAFFIC.items(), *(GIVING_UP.items() if with_faults else ())]
        self._http, self._grpc = Http(self._server.http_address), Grpc(self._server.grpc_address)
        for turn in itertools.count():
            rounds, position = divmod(turn, len(deck))
            if is_done(rounds):
                break
            if not position:
                self._random.shuffle(deck)
            kind, play = deck[position]
            try:
                play(self, kind)
            except Exception:
                self._ledger.violate(f"{kind}: {traceback.format_exc(limit=-2)}")
                self._http.hang_up()
                self._grpc.close()
                return
        self._grpc.close()
        self._http.close()

    # Requests.

    def _tensor(self, rows, length):
        return self._values.integers(1, 1 << 40, (rows, length))

    def _input(self, model, large=False):
        choose = self._random.choice
        if model in ("tokens", "reader"):
            # 300 responses are more than a sender may be ahead.
            count, width = choose([(1, 1), (5, 1), (5, 3), (20, 1), (20, 3), (300, 1), (4, ARENA_ELEMENTS)])
            return np.array([[self._random.getrandbits(40), count, width]])
        if large:
            return self._tensor(1, choose(_LARGE_LENGTHS))
        return self._tensor(choose(MODELS[model].rows), choose([4, 4, 4, 7, ARENA_ELEMENTS]))

    def _request(self, kind, model, large=False, **options):
        x = self._input(model, large)
        return self._ledger.begin(Request(kind, model, x, MODELS[model].answer(x), **options))

    def _any_request(self, kind, **options):
        family, models = self._random.choice([*_ONE_ANSWER.items()])
        return self._request(kind, self._random.choice(models), family == "large tensor", **options)

    def _http_message(self, request):
        return infer_message(request, binary=request.x.size > 100 or self._random.random() < 0.5)

    def _exchange(self, protocol, requests):
        """Sends them all before it reads, and returns their outcomes."""
        if protocol == "HTTP":
            self._http.send(b"".join(map(self._http_message, requests)))
            endings = [self._http.read_answer(request) for request in requests]
        elif protocol == "gRPC":
            calls = [self._grpc.start(request) for request in requests]
            endings = [self._grpc.wait(*pair) for pair in zip(requests, calls, strict=True)]
        else:
            endings = self._grpc.stream(requests)
        return self._end(requests, endings)

    def _end(self, requests, endings):
        return [self._ledger.end(*pair) for pair in zip(requests, endings, strict=True)]

    def _pause(self):
        time.sleep(self._random.choice([0, 0.001, 0.003, 0.01]))

    # Traffic that waits for its answers.

    def infer(self, kind, family, protocol):
        large = family == "large tensor"
        count = 1 if protocol == "HTTP" else self._random.randint(1, 3 if large else 6)
        models = self._random.choices(_ONE_ANSWER[family], k=count)
        self._exchange(protocol, [self._request(kind, model, large) for model in models])

    def pipeline(self, kind):
        """Small enough that the socket takes them all while the server is not reading."""
        models = self._random.choices(["batched", "native", "relay", "leader", "pipeline"], k=4)
        tensors = [self._tensor(1, 4) for _ in models]
        requests = [Request(kind, model, x, MODELS[model].answer(x)) for model, x in zip(models, tensors, strict=True)]
        self._exchange("HTTP", [*map(self._ledger.begin, requests)])

    def refuse_one(self, kind):
        """The model's error goes to the one request of a batch that it is for."""
        x = -self._tensor(1, 4)
        bad = self._ledger.begin(Request(kind, "batched", x, [], refusal=f"refused {x.min()}."))
        self._exchange("gRPC", [self._request(kind, "batched"), bad, self._request(kind, "batched")])

    def refuse_part(self, kind):
        """One row fails its part, and so its request, once."""
        x = self._tensor(50, 4)
        x[self._random.randrange(len(x))] *= -1
        bad = self._ledger.begin(Request(kind, "splitter", x, [], refusal=f"refused {x.min()}."))
        self._exchange("gRPC", [self._request(kind, "splitter"), bad, self._request(kind, "splitter")])

    def read_events(self, kind):
        request = self._request(kind, "tokens")
        self._ledger.end(request, self._http.events(request))

    def read_stream(self, kind):
        self._exchange("stream", self._mixture(kind))

    def _mixture(self, kind):
        requests = [self._request(kind, "tokens") for _ in range(self._random.randint(1, 3))]
        requests += [self._any_request(kind) for _ in range(self._random.randint(0, 3))]
        self._random.shuffle(requests)
        return requests

    def _steps(self, kind):
        """A new sequence's requests, of which the ledger knows nothing yet."""
        model, count = self._random.choice(["implicit", "keeper"]), self._random.randint(3, 7)
        length, id, since = self._random.choice([4, 4, ARENA_ELEMENTS]), next(_sequence_ids), time.monotonic()
        steps, state = [], 0
        for position in range(count):
            state = fold(state, x := self._tensor(1, length))
            flags = {"sequence_id": id, "sequence_start": position == 0, "sequence_end": position == count - 1}
            steps.append(Request(kind, model, x, [state], flags, since=since))
        return steps

    def _in_turn(self, protocol, steps):
        """Stops at a step that fails, and says whether none did."""
        return all(self._exchange(protocol, [self._ledger.begin(step)]) == [RIGHT] for step in steps)

    def sequence(self, kind, protocol):
        steps = self._steps(kind)
        if protocol == "stream":
            self._exchange(protocol, [*map(self._ledger.begin, steps)])
        else:
            self._in_turn(protocol, steps)

    # Traffic that gives up. A fault is counted only if the request had not ended by then.

    def _count(self, kind, outcomes):
        if GIVEN_UP in outcomes:
            self._ledger.fault(kind)

    def _cancel(self, kind, request):
        call = self._grpc.start(request)
        self._pause()
        call.cancel()
        self._count(kind, self._end([request], [self._grpc.wait(request, call)]))

    def _vanish(self, kind, request, protocol, midway=False):
        is_http = protocol == "HTTP"
        message = self._http_message(request) if is_http else raw_call(request)
        sock = connect(self._server.http_address if is_http else self._server.grpc_address)
        with contextlib.closing(sock):
            sock.sendall(message[: self._random.randrange(1, len(message))] if midway else message)
            self._pause()
            hang_up(sock, abruptly=self._random.random() < 0.5)
        self._count(kind, self._end([request], [Ending(given_up=True)]))

    def cancel_call(self, kind):
        self._cancel(kind, self._any_request(kind))

    def miss_deadline(self, kind):
        request = self._any_request(kind, excuse="(?i)deadline")
        call = self._grpc.start(request, timeout=self._random.choice([0.002, 0.005, 0.02]))
        self._count(kind, self._end([request], [self._grpc.wait(request, call)]))

    def cancel_stream(self, kind):
        requests = self._mixture(kind)
        self._count(kind, self._end(requests, self._grpc.stream(requests, self._random.randint(1, 4))))

    def disconnect(self, kind, protocol, midway):
        self._vanish(kind, self._any_request(kind), protocol, midway)

    def leave_events(self, kind):
        request = self._request(kind, "tokens")
        self._count(kind, self._end([request], [self._http.events(request, self._random.randint(1, 3))]))
        self._http.hang_up(abruptly=self._random.random() < 0.5)
        self._http = Http(self._server.http_address)

    def break_sequence(self, kind):
        """Gives up the last step but one, and then sends the last, in case the sequence is still open."""
        *before, dropped, last = self._steps(kind)
        if not self._in_turn("gRPC", before):
            return
        self._ledger.begin(dropped)
        dropped.excuse = last.excuse = "was cancelled|must specify the START flag"
        if self._random.random() < 0.5:
            self._cancel(kind, dropped)
        else:
            self._vanish(kind, dropped, "HTTP")
        last.alternatives = ([fold(before[-1].expected[0], last.x)],)
        self._in_turn("gRPC", [last])


_partial = functools.partial

TRAFFIC = {
    **{
        f"{family}, {protocol}": _partial(Client.infer, family=family, protocol=protocol)
        for family in _ONE_ANSWER
        for protocol in ("HTTP", "gRPC")
    },
    "pipelined, HTTP": Client.pipeline,
    "an error in a batch, gRPC": Client.refuse_one,
    "an error in a part, gRPC": Client.refuse_part,
    "decoupled, SSE": Client.read_events,
    "decoupled, gRPC stream": Client.read_stream,
    "sequence, HTTP": _partial(Client.sequence, protocol="HTTP"),
    "sequence, gRPC": _partial(Client.sequence, protocol="gRPC"),
    "sequence, gRPC stream": _partial(Client.sequence, protocol="stream"),
}
GIVING_UP = {
    "cancel a call": Client.cancel_call,
    "cancel a stream": Client.cancel_stream,
    "miss a deadline": Client.miss_deadline,
    "break off a sequence": Client.break_sequence,
    "disconnect from SSE": Client.leave_events,
    **{
        f"disconnect {when}, {protocol}": _partial(Client.disconnect, protocol=protocol, midway=midway)
        for when, midway in (("in mid-request", True), ("while waiting", False))
        for protocol in ("HTTP", "gRPC")
    },
}

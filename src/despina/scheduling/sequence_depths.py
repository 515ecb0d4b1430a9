"""How many requests wait in an instance's sequences, kept so that a prediction need not visit each of them."""


class QueueDepths:
    def __init__(self) -> None:
        self._longer_than: list[int] = []  # by length, how many queues are
        self._total = 0

    def change(self, old: int, new: int) -> None:
        """One queue's length has gone from `old` to `new`."""
        counts = self._longer_than
        self._total += new - old
        if new > len(counts):
            counts += [0] * (new - len(counts))
        for length in range(old, new):
            counts[length] += 1
        for length in range(new, old):
            counts[length] -= 1
        while counts and not counts[-1]:
            counts.pop()

    def within(self, depth: int) -> int:
        """How many requests are among the first `depth` of their queues."""
        counts = self._longer_than
        return sum(counts[:depth]) if 2 * depth < len(counts) else self._total - sum(counts[depth:])

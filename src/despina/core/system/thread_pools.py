"""How long the threads of the libraries' pools spin before they sleep.

A thread that spins for a partner which has no core only keeps a core from it, so on a busy host each operation costs
a whole spin. These limits are short, but span the gap between two operations. The figures behind them are in
docs/reference/benchmarks.md, under "A busy host".
"""

from collections.abc import Mapping

# Each variable, its value, and the others by which a user chooses the same thing. It would overrule those.
_SPIN_LIMITS = (
    ("GOMP_SPINCOUNT", "3000", ("OMP_WAIT_POLICY",)),  # GNU OpenMP, in turns of its loop; its default is 300,000
    ("KMP_BLOCKTIME", "1", ("OMP_WAIT_POLICY", "KMP_LIBRARY")),  # LLVM's and Intel's, in ms; their default is 200
    # As a power of two, in cycles; its default is 28. Less does harm: the caller spins until a helper has woken.
    ("OPENBLAS_THREAD_TIMEOUT", "24", ()),
)

# Config entries for an ONNX Runtime session. A release that does not know one ignores it.
ONNX_SPIN_LIMITS = {
    "session.force_spinning_stop": "1",  # between runs
    "session.intra_op.spin_duration_us": "50",
    "session.inter_op.spin_duration_us": "50",
}


def spin_limits(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables to add to an environment: a limit for each library whose waiting it leaves open."""
    return {name: value for name, value, others in _SPIN_LIMITS if not any(map(variables.get, (name, *others)))}

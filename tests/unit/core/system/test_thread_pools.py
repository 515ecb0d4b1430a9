"""A limit on spinning is added only where the user has not said how that library waits."""

import pytest

from despina.core.system.thread_pools import spin_limits

GNU, LLVM, BLAS = "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "OPENBLAS_THREAD_TIMEOUT"


@pytest.mark.parametrize(
    ("variables", "added"),
    [
        ({"OMP_NUM_THREADS": "4"}, {GNU, LLVM, BLAS}),
        ({"OMP_WAIT_POLICY": "ACTIVE"}, {BLAS}),
        ({"OMP_WAIT_POLICY": "passive"}, {BLAS}),
        ({"KMP_LIBRARY": "turnaround"}, {GNU, BLAS}),
        ({GNU: "0"}, {LLVM, BLAS}),
        ({LLVM: "infinite", BLAS: "28"}, {GNU}),
        ({"OMP_WAIT_POLICY": "", GNU: ""}, {GNU, LLVM, BLAS}),  # as a chart or a Compose file leaves them
    ],
)
def test_the_users_choice_wins(variables, added):
    assert set(spin_limits(variables)) == added

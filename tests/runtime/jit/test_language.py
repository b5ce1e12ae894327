"""Control flow, and the mistakes that tracing catches before anything runs."""

import ctypes

import numpy as np
import pytest

from corewise._runtime import jit
from corewise._runtime.jit import ISAS, TraceError, buckets, lanes, loop, var, when, while_loop

GENERIC = ISAS["generic"]


def collatz(steps, starts):
    for index in loop(starts.length):
        n, count = var(starts[index]), var(0)
        for _ in while_loop(lambda n=n: n > 1):
            n.set(jit.select((n % 2).equals(0), n // 2, 3 * n + 1))
            count.set(count + 1)
        steps[index] = count


def test_loops_and_variables():
    steps = np.zeros(4, np.int64)
    jit.bind(collatz, GENERIC, steps, np.array([1, 2, 6, 27]))()
    assert steps.tolist() == [0, 1, 8, 111]


def bucketing(out):
    for count in loop(out.length):
        for size in buckets(count, (1, 2, 4)):
            out[count] = out[count] + size


def test_exactly_the_smallest_bucket_that_fits_runs():
    out = np.zeros(6, np.int64)
    jit.bind(bucketing, GENERIC, out)()
    assert out.tolist() == [0, 1, 2, 4, 4, 0]


def calling(out, function):
    out[0] = jit.call(function.view(jit.pointer)[0, 0], jit.constant(jit.i32, 20), returns_int=True)


def test_a_kernel_can_call_a_c_function():
    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(lambda x: 2 * x + 2)
    out = np.zeros(1, np.int32)
    jit.bind(calling, GENERIC, out, np.array([[ctypes.cast(callback, ctypes.c_void_p).value]]))()
    assert out[0] == 42


def python_if(x):
    if x[0, 0] > 0:
        pass


def escaping_value(x):
    with when(x[0, 0] > 0):
        inner = x[0, 1]
    x[0, 0] = inner


def python_break(x):
    for _ in loop(3):
        break


def mixed_types(x):
    x[0, 0] = x[0, 0] + x.length


def past_the_end(x):
    x[0, lanes(1)] = 0.0


def too_few_indices(x):
    x[0] = 0.0


def vector_condition(x):
    with when(x[0, :] > 0):
        pass


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (python_if, "no truth"),
        (escaping_value, "outside the block"),
        (python_break, "`break`"),
        (mixed_types, "expected"),
        (past_the_end, "outside an axis of 16"),
        (too_few_indices, "2 axes"),
        (vector_condition, "one truth value"),
    ],
)
def test_mistakes_are_caught_while_tracing(function, message):
    with pytest.raises(TraceError, match=message):
        jit.bind(function, GENERIC, np.zeros((2, 16), np.float32))


def test_a_closure_is_refused_since_the_cache_would_confuse_its_values():
    number = 1

    def closure(x):
        x[0] = number

    with pytest.raises(TraceError, match="closure"):
        jit.bind(closure, GENERIC, np.zeros(1, np.int64))

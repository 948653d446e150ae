"""A valid call with some arguments spoiled either works, or raises one of the three documented errors."""

import decimal
import dis
import fractions

import hypothesis
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from support.cache_cases import CacheCase
from support.cases import Case
from support.dry_run import DryRun
from support.variants import ALL_DENSE, ALL_PACKED, ALL_PAGED, CAUSAL, DENSE_CACHE, PAGED

import cuflash

FUNCTIONS = ["attention", "attention_backward", "decode", "append", "merge"]
SCALARS = [
    *(None, True, False, 0, 1, -1, 2, 7, 2**31, -(2**31), 2**63 - 1, 2**63, -(2**63), 2**64, 10**400, -(10**5000)),
    *(0.0, -0.0, 0.5, 1.0, 1e-45, 5e-324, 1e-30, 3e38, -3e38, 1e308, np.inf, -np.inf, np.nan, 1 - 2**-53, 1j),
    *(np.True_, np.int8(-3), np.uint64(2**64 - 1), np.float16(0.5), np.longdouble(2), ml_dtypes.bfloat16(0.5)),
    *(np.timedelta64(1, "ns"), np.datetime64(1, "s"), fractions.Fraction(10**400, 3), decimal.Decimal(1)),
    *("", "bhsd", "cpu", "hopper", "portable", b"bshd", {}, {1: 2}, {3}, range(2), slice(2), ..., object(), len, int),
]
DTYPES = [*"?bBhiIqQefdgDO", "U1", "S2", "V0", "V3", "m8", ">f4", ">i8", "f4,f4"]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4]
GIANT = [65_536, 10**9 - 1, 10**9, 2**31, 2**32 + 1, 2**40]


def valid_call(function, number):
    """All the arguments, by name."""
    if function == "merge":
        outs = [np.ones((2, 5, 3, 8), dtype) for dtype in ("e", "e", "f")[: number + 1]]
        return {"outs": outs, "lses": [np.ones((2, 3, 5), "f") for _ in outs]}
    if function in ("decode", "append"):
        variant = (DENSE_CACHE, PAGED, ALL_PAGED)[number]
        *arrays, options = getattr(CacheCase(variant, (2, 2), (9, 4), page_size=8), function)()
        names = "q k_cache v_cache cache_lens" if function == "decode" else "k_cache v_cache k v start"
        return dict(zip(names.split(), arrays, strict=True)) | options
    q, k, v, dout, dlse, options = Case((CAUSAL, ALL_DENSE, ALL_PACKED)[number], 5, 7, sinks=True, dlse=True).build()
    backward = {"dout": dout, "out": dout, "lse": dlse, "dlse": dlse, "bias_grad": "bias" in options}
    return {"q": q, "k": k, "v": v} | options | (backward if function == "attention_backward" else {})


def is_plain(value):
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size < 10**6


def altered(array, rng):
    def one_of(choices):
        return choices[rng.integers(len(choices))]

    axis = int(rng.integers(max(array.ndim, 1)))
    at, array = (slice(None),) * axis, np.atleast_1d(array)
    return one_of(
        [
            lambda: np.zeros(array.shape, one_of(DTYPES)),
            lambda: array.astype(one_of([array.dtype.newbyteorder(), *"?iqefd"])),
            lambda: np.full(array.shape, one_of([-1, 2**31, 2**63 - 1, -(2**63)])).astype(array.dtype),
            lambda: array[(*at, one_of([None, slice(0), slice(1), slice(1, None), slice(None, None, -1)]))],
            lambda: np.asarray(array.sum(axis, array.dtype.type)),
            lambda: array.swapaxes(axis, -1 - (array.ndim > 2)),
            lambda: np.broadcast_to(array, (*[1] * one_of([0, 1, 9]), *array.shape)),
            lambda: np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape),
            lambda: np.ma.array(array),
            lambda: array.tolist(),
            lambda: memoryview(array),
        ]
    )()


def spoiled(value, others, rng):
    kind = rng.integers(8)
    if kind < 5 and is_plain(value):
        return altered(value, rng)
    if kind < 5 and type(value) in (tuple, list) and value:
        index = rng.integers(len(value))
        return [*value[:index], spoiled(value[index], others, rng), *value[index + 1 :]]
    if kind == 5:
        return others[rng.integers(len(others))]
    scalars = [SCALARS[index] for index in rng.integers(len(SCALARS), size=rng.choice([0, 1, 2, 2, 2, 3]))]
    return scalars if kind == 6 else SCALARS[rng.integers(len(SCALARS))]


def stretched(value, old, new):
    """Every axis of one length gets another, so that a call stays consistent."""
    if type(value) in (tuple, list):
        return [stretched(item, old, new) for item in value]
    if type(value) is not np.ndarray or old not in value.shape:
        return value
    shape = tuple(new if size == old else size for size in value.shape)
    if np.prod(shape, dtype=float) > 2**56:
        return value
    return np.broadcast_to(value[tuple(slice(1 if size == old else None) for size in value.shape)], shape)


@pytest.fixture(params=["cpu", 90, 75], scope="module")
def framework(request):
    return None if request.param == "cpu" else DryRun(request.param)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_spoiled_arguments(function, framework):
    call, outcomes = getattr(cuflash, function), set()
    names = call.__code__.co_varnames[: call.__code__.co_argcount + call.__code__.co_kwonlyargcount]

    @hypothesis.settings(max_examples=8 * hypothesis.settings().max_examples)
    @hypothesis.given(st.integers(0, 2**64))
    def _(seed):
        rng = np.random.default_rng(seed)
        arguments = valid_call(function, rng.integers(3)) | ({} if framework else {"backend": "cpu"})
        for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
            name = str(rng.choice(names if rng.random() < 0.5 else list(arguments)))
            arguments[name] = spoiled(arguments.get(name), list(arguments.values()), rng)
            hypothesis.note(f"spoiled: {name}")
        if rng.random() < 0.3:
            on_the_cpu = framework is None or "backend" in arguments
            old, new = rng.choice([1, 2, 3, 5, 7, 8]), rng.choice([0, 1, 3, *([] if on_the_cpu else GIANT)])
            arguments = {name: stretched(value, old, int(new)) for name, value in arguments.items()}
            hypothesis.note(f"axes of {old} have {new}")
        try:
            call(**{name: framework.own(value) if framework else value for name, value in arguments.items()})
            outcomes.add("works")
        except (TypeError, ValueError, cuflash.BackendError) as error:
            outcomes.add("refused")
            assert_deliberate(error)

    _()
    assert outcomes == {"works", "refused"}


def assert_deliberate(error):
    """NumPy's and Python's own errors are of the same types, but name no argument."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    if not (raised and last.tb_frame.f_globals["__name__"].startswith("cuflash.")):
        raise error

"""Computes on arrays in host memory: with the CPU backend, or by a round trip to a GPU."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cuflash import _cpu, _gpu
from cuflash._problem import Append, ArraySpec
from cuflash._validate.common import AnyProblem

Views = list[NDArray[Any]]


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def written_arrays(problem: AnyProblem) -> tuple[str, ...]:
    if isinstance(problem, Append):
        return ("k", "v")
    return ("dq", "dk", "dv", "dbias", "dsinks") if "dout" in problem.arrays else ("out", "lse")


def host_runner(problem: AnyProblem, *, prefer_gpu: bool) -> Callable[[Views], None]:
    """A function of one view per array of the problem, in its axes, that fills the results."""
    if problem.backend == "cpu" or (problem.backend == "auto" and not (prefer_gpu and _gpu.usable())):
        return functools.partial(_cpu.run, problem)
    return _RoundTrip(problem)


class _RoundTrip:
    """Uses CuPy's current device, stream and allocator, and only plain copies."""

    def __init__(self, problem: AnyProblem) -> None:
        _gpu.device(0)  # raises BackendError, with the fix, unless there is a GPU to go to
        self.written = written_arrays(problem)
        arrays = {name: self._staged(name, spec) for name, spec in problem.arrays.items()}
        self.problem = dataclasses.replace(problem, arrays=arrays)
        self.plans: dict[int, Any] = {}

    def _staged(self, name: str, spec: ArraySpec) -> ArraySpec:
        """Compact, except that the broadcast axes of an input are not expanded."""
        if spec.on_host or name in self.written or 0 in spec.shape:
            return ArraySpec.compact(spec.shape, spec.dtype)._replace(on_host=spec.on_host)
        repeated = [size > 1 and stride == 0 for size, stride in zip(spec.shape, spec.strides, strict=True)]
        stored = tuple(1 if repeats else size for size, repeats in zip(spec.shape, repeated, strict=True))
        dense = ArraySpec.compact(stored, spec.dtype).strides
        strides = tuple(0 if repeats else stride for stride, repeats in zip(dense, repeated, strict=True))
        return ArraySpec(spec.shape, strides, spec.dtype)

    def __call__(self, views: Views) -> None:
        import cupy

        ordinal, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()
        if ordinal not in self.plans:
            self.plans[ordinal] = _gpu.plan(self.problem, _gpu.device(ordinal))
        plan = self.plans[ordinal]

        values: list[Any] = []
        buffers = {}
        for (name, spec), view in zip(self.problem.arrays.items(), views, strict=True):
            if spec.on_host:
                values.append(view)
                continue
            if name in self.written and not isinstance(self.problem, Append):  # which leaves most of a cache alone
                buffers[name] = cupy.empty(view.nbytes, np.uint8)
            else:
                stored = view[(*(slice(None) if stride else slice(1) for stride in spec.strides), ...)]
                buffers[name] = cupy.asarray(
                    np.ascontiguousarray(stored, numpy_dtype(spec.dtype)).ravel().view(np.uint8)
                )
            values.append(buffers[name].data.ptr)
        workspace = cupy.empty(plan.workspace_bytes, np.uint8)
        plan.launch(values, workspace.data.ptr, stream.ptr)
        for (name, spec), view in zip(self.problem.arrays.items(), views, strict=True):
            if name in self.written and view.size:
                view[...] = buffers[name].get().view(numpy_dtype(spec.dtype)).reshape(spec.shape)

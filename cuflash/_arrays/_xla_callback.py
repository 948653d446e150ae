"""What XLA calls at run time, on its own buffers and stream."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cuflash import _gpu
from cuflash._arrays import Arrays, _capsule
from cuflash._host import host_runner, numpy_dtype
from cuflash._problem import ArraySpec
from cuflash._settings import Settings
from cuflash._validate import Validated, validate

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError as error:
    raise ImportError(f"cuflash needs JAX 0.6.2 or newer, got {jax.__version__}") from error

_SEED = jax.ShapeDtypeStruct((), np.int64)
_TARGETS = {"cpu": "xla_buffer_python_cpu_callback", "cuda": "xla_buffer_python_gpu_callback"}


def validate_shapes(arrays: Arrays, settings: Settings) -> Validated:
    """XLA's buffers are compact and aligned, so shapes and dtypes tell all."""
    return _validated(tuple((name, array.shape, array.dtype) for name, array in arrays.items()), settings)


def validate_operands(operands: Arrays, settings: Settings) -> Validated:
    return validate_shapes({**operands, "seed": _SEED} if "seed" in operands else operands, settings)


@functools.lru_cache(maxsize=1024)
def _validated(arrays: tuple[tuple[str, tuple[int, ...], Any], ...], settings: Settings) -> Validated:
    return validate({name: ArraySpec.compact(shape, str(dtype)) for name, shape, dtype in arrays}, settings)


def result_types(validated: Validated, operands: Arrays) -> list[Any]:
    """A cache that is appended to is both an operand and a result."""
    caches = [jax.core.ShapedArray(operands[name].shape, operands[name].dtype) for name in validated.overwritten]
    return caches + [jax.core.ShapedArray(spec.shape, numpy_dtype(spec.dtype)) for spec in validated.results.values()]


def call(platform: str, operands: Arrays, settings: Settings) -> Any:
    """The results, on the device that holds `operands`."""
    validated = validate_operands(operands, settings)
    types = result_types(validated, operands)
    if not any(math.prod(result.shape) for result in types):
        return [jnp.zeros(result.shape, result.dtype) for result in types]
    if platform != "cpu" and settings.backend == "cpu":
        on_copies = functools.partial(_on_copies, validated, _host_function(validated))
        return jax.pure_callback(on_copies, types, *operands.values())
    callback, scratch = _callback(platform, validated)
    function = buffer_callback(callback, types + scratch, input_output_aliases=_aliases(validated))
    return function(*operands.values())[: len(types)]


class ShardCall:
    """The same for one device's shard, whose shape is known only once XLA has partitioned the program.

    That is too late for `buffer_callback` to list a callback with the program. So this one is listed beforehand, is
    called by its number through the same handler, and learns the shapes from its buffers.
    """

    def __init__(self, module_context: Any, platform: str, operands: Arrays, settings: Settings) -> None:
        self.platform, self.settings = platform, settings
        self.dtypes = {name: operand.dtype for name, operand in operands.items()}
        self.callbacks: dict[tuple[Any, ...], tuple[Callable[..., None], list[Any]]] = {}
        self.number = np.uint64(len(module_context.host_callbacks))
        module_context.add_host_callback(self._run)

    def __call__(self, operands: Arrays) -> Any:
        validated = validate_operands(operands, self.settings)
        types, (_, scratch) = result_types(validated, operands), self._prepared(*operands.values())
        function = jax.ffi.ffi_call(_TARGETS[self.platform], types + scratch, input_output_aliases=_aliases(validated))
        return function(*operands.values(), index=self.number)[: len(types)]

    def _prepared(self, *operands: Any) -> tuple[Callable[..., None], list[Any]]:
        shapes = tuple(tuple(operand.shape) for operand in operands)
        if shapes not in self.callbacks:
            types = dict(zip(self.dtypes, map(jax.ShapeDtypeStruct, shapes, self.dtypes.values()), strict=True))
            self.callbacks[shapes] = _callback(self.platform, validate_operands(types, self.settings))
        return self.callbacks[shapes]

    def _run(self, context: Any, *buffers: Any) -> tuple[()]:
        inputs, results = buffers[: len(self.dtypes)], list(buffers[len(self.dtypes) :])
        self._prepared(*inputs)[0](context, results, *inputs)
        return ()


def _callback(platform: str, validated: Validated) -> tuple[Callable[..., None], list[Any]]:
    """A function for `buffer_callback`, and the scratch arrays that it wants after the results."""
    if platform == "cpu":
        fill = _host_function(validated)
        return lambda _, results, *inputs: fill(inputs, results), []
    launcher = _Launcher(validated)
    return launcher, [jax.ShapeDtypeStruct((math.ceil(launcher.workspace_bytes / 4),), np.uint32)]


def _aliases(validated: Validated) -> dict[int, int]:
    """XLA copies an aliased operand first, unless it is donated or has no other use."""
    return {list(validated.arrays).index(name): index for index, name in enumerate(validated.overwritten)}


def _host_function(validated: Validated) -> Callable[..., None]:
    compute = host_runner(validated.problem, prefer_gpu=False)

    def fill(inputs: Any, results: Any) -> None:
        views = {name: np.asarray(buffer) for name, buffer in _named(validated, inputs, results).items()}
        if "seed" in views:
            views["seed"] = views["seed"].view(np.int64)
        compute(validated.views(views))

    return fill


def _named(validated: Validated, inputs: Any, results: Any) -> Arrays:
    """The buffers in the problem's order. A cache that is written to is taken from among the results."""
    buffers = dict(zip((name for name in validated.arrays if name not in validated.results), inputs, strict=True))
    return buffers | dict(zip((*validated.overwritten, *validated.results), results, strict=True))


def _on_copies(validated: Validated, fill: Callable[..., None], *inputs: Any) -> list[Any]:
    given = dict(zip(validated.arrays, inputs, strict=False))
    results = [np.array(given[name]) for name in validated.overwritten]
    results += [np.empty(spec.shape, numpy_dtype(spec.dtype)) for spec in validated.results.values()]
    fill(inputs, results)
    return results


class _Launcher:
    """The callback on a GPU. It compiles when it is made, since XLA has to know the workspace's size beforehand."""

    def __init__(self, validated: Validated) -> None:
        self.validated, self.problem = validated, validated.problem
        ordinal = jax.local_devices(backend="cuda")[0].local_hardware_id
        self.plans = {ordinal: _gpu.plan(self.problem, _gpu.device(ordinal))}
        self.workspace_bytes = max(self.plans[ordinal].workspace_bytes, 16)

    def __call__(self, context: Any, results: list[Any], *inputs: Any) -> None:
        ordinal = results[-1].__dlpack_device__()[1]
        if ordinal not in self.plans:
            self.plans[ordinal] = _gpu.plan(self.problem, _gpu.device(ordinal))
        plan = self.plans[ordinal]
        if plan.workspace_bytes > self.workspace_bytes:
            raise RuntimeError(
                f"GPU {ordinal} differs from JAX's first; choose cards of one kind with CUDA_VISIBLE_DEVICES"
            )
        buffers = *_named(self.validated, inputs, results[:-1]).values(), results[-1]
        *addresses, workspace = everything = [_address(buffer) for buffer in buffers]
        if any(address % 16 for address in everything):
            raise RuntimeError("XLA gave cuflash a buffer that does not start on a multiple of 16 bytes")
        # XLA can drop an alias, as when it has the call write straight into a slice of a loop's result.
        for operand, result in _aliases(self.validated).items():
            source, destination = _address(inputs[operand]), _address(results[result])
            if source != destination:
                size = math.prod(inputs[operand].shape) * inputs[operand].dtype.itemsize
                _gpu.device(ordinal).copy(destination, source, size, context.stream)
        plan.launch([*addresses, *self.validated.constants], workspace, context.stream)


def _address(buffer: Any) -> int:
    """Through DLPack, because the CUDA array interface has no bfloat16."""
    capsule = buffer.__dlpack__()
    tensor, _ = _capsule.open_capsule("XLA's buffer", capsule)
    return int((tensor.data or 0) + tensor.byte_offset)

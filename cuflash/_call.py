"""Runs a call on arrays whose memory is at hand.

All that follows from shapes, strides, dtypes and settings is worked out once and remembered. A repeated
call reads a few attributes, allocates its results and launches.
"""

import functools
from typing import TYPE_CHECKING, Any

from cuflash import _gpu, _values
from cuflash._host import host_runner
from cuflash._problem import ArraySpec
from cuflash._settings import Settings
from cuflash._validate import Validated, label, validate

if TYPE_CHECKING:
    from cuflash._arrays._adapter import Adapter

Arrays = dict[str, Any]


def run(adapter: "Adapter", arrays: Arrays, settings: Settings) -> Arrays:
    """Each of `arrays` is the adapter's own kind, or the `host_values` of a small option."""
    native, locate = adapter.array_type, adapter.locate
    if len(arrays) == 3:  # The commonest call is spared the loop.
        (q, q_address), (k, k_address), (v, v_address) = locate(arrays["q"]), locate(arrays["k"]), locate(arrays["v"])
        return prepare(adapter, settings, ("q", "k", "v"), q, k, v).run(arrays, [q_address, k_address, v_address])
    signatures: list[Any] = []
    values: list[Any] = []
    for array in arrays.values():
        signature, value = locate(array) if isinstance(array, native) else ((array.shape,), array)
        signatures.append(signature)
        values.append(value)
    return prepare(adapter, settings, tuple(arrays), *signatures).run(arrays, values)


@functools.lru_cache(maxsize=1024)
def prepare(adapter: "Adapter", settings: Settings, names: tuple[str, ...], *signatures: Any) -> "_Call":
    specs: dict[str, ArraySpec] = {}
    ordinals: dict[str, int | None] = {}
    for name, signature in zip(names, signatures, strict=True):
        if len(signature) == 1:
            specs[name] = ArraySpec.compact(signature[0], _values.SMALL_OPTIONS[name])._replace(on_host=True)
            continue
        specs[name], ordinals[name] = adapter.describe(name, signature)
        if ordinals[name] != ordinals["q"]:
            here, there = ("the CPU" if ordinals[one] is None else f"GPU {ordinals[one]}" for one in ("q", name))
            raise ValueError(f"{label(name)} must be on q's device, {here}, but it is on {there}")
    validated = validate(specs, settings, mirror_strides=adapter.mirrors_strides)
    ordinal = ordinals["q"]
    if ordinal is None or settings.backend == "cpu":
        return _HostCall(adapter, validated, ordinal)
    return _DeviceCall(adapter, validated, ordinal)


class _Call:
    def __init__(self, adapter: "Adapter", validated: Validated, ordinal: int | None) -> None:
        self.adapter, self.validated, self.problem = adapter, validated, validated.problem
        specs = self.problem.arrays
        self.allocators = [(name, adapter.allocator(spec, ordinal)) for name, spec in validated.results.items()]
        self.lengths = [name for name in _values.LENGTHS if name in specs]
        self.out_given = not self.problem.backward and "out" not in validated.results
        if self.out_given:
            _values.check_distinct_elements(specs["out"])
            given = [(name, spec) for name, spec in specs.items() if name not in validated.results]
            self.extents = {
                name: (i, *_values.extent(spec)) for i, (name, spec) in enumerate(given) if not spec.on_host
            }

    def run(self, arrays: Arrays, values: list[Any]) -> Arrays:
        raise NotImplementedError

    def claim_out(self, out: Any, addresses: list[Any]) -> Arrays:
        specs = self.problem.arrays
        index, low, high = self.extents["out"]
        address = addresses[index]
        for name, (index, other_low, other_high) in self.extents.items():
            other = addresses[index]
            near = name != "out" and address + low < other + other_high and other + other_low < address + high
            if near and _values.share_memory(specs["out"], address, specs[name], other):
                raise ValueError(f"out must not overlap an input, but it shares memory with {label(name)}")
        self.adapter.will_write(out)
        return {"out": out}


class _DeviceCall(_Call):
    """Kernels work on the arrays where they lie."""

    def __init__(self, adapter: "Adapter", validated: Validated, ordinal: int) -> None:
        super().__init__(adapter, validated, ordinal)
        self.ordinal, self.device = ordinal, adapter.device(ordinal)
        self.address, self.stream = adapter.address, adapter.stream
        self.plan = _gpu.plan(self.problem, self.device)
        size = self.plan.workspace_bytes
        self.workspace = adapter.workspace(size, ordinal) if size else None
        on_host = [(i, name, spec) for i, (name, spec) in enumerate(self.problem.arrays.items()) if spec.on_host]
        self.host_shapes = [(i, spec.shape) for i, _, spec in on_host]
        # One position for the whole call is a setting, like the window; anything more is data.
        self.uncapturable = [
            name
            for _, name, spec in on_host
            if name in _values.LENGTHS or (name in _values.POSITIONS and max(spec.shape, default=1) > 1)
        ]

    def run(self, arrays: Arrays, values: list[Any]) -> Arrays:
        address, stream = self.address, self.stream(self.ordinal)
        if self.lengths or self.uncapturable:
            self._check_lengths(arrays, stream)
        if self.host_shapes:
            for index, shape in self.host_shapes:
                values[index] = values[index].reshape(shape)
        results = self.claim_out(arrays["out"], values) if self.out_given else {}
        for name, allocate in self.allocators:
            results[name] = result = allocate()
            values.append(address(result))
        if self.workspace is None:
            self.plan.launch(values, 0, stream)
        else:
            workspace = self.workspace()  # The allocator reuses it only for later work on this stream.
            self.plan.launch(values, address(workspace), stream)
        return results

    def _check_lengths(self, arrays: Arrays, stream: int) -> None:
        if self.uncapturable and self.device.capturing(stream):
            raise ValueError(
                f"{label(self.uncapturable[0])} is on the host, so the CUDA graph being captured would freeze its "
                "values; give it as an array on q's GPU"
            )
        reads_device = _values.checks_device_values() and not self.device.capturing(stream)
        for name in self.lengths:
            if self.problem.arrays[name].on_host:
                _values.check_lengths(name, arrays[name], self.problem)
            elif reads_device:
                _values.check_lengths(name, self.adapter.to_host(arrays[name]), self.problem)


class _HostCall(_Call):
    """The work is done on NumPy views of the arrays, or on copies if they live on a GPU."""

    def __init__(self, adapter: "Adapter", validated: Validated, ordinal: int | None) -> None:
        super().__init__(adapter, validated, ordinal)
        self.ordinal = ordinal
        self.compute = host_runner(self.problem, prefer_gpu=adapter.prefers_gpu)

    def run(self, arrays: Arrays, values: list[Any]) -> Arrays:
        adapter, specs = self.adapter, self.problem.arrays
        views = {name: array if specs[name].on_host else adapter.to_host(array) for name, array in arrays.items()}
        for name in self.lengths:
            if self.ordinal is None or specs[name].on_host or _values.checks_device_values():
                _values.check_lengths(name, views[name], self.problem)
        results = self.claim_out(arrays["out"], values) if self.out_given else {}
        for name, allocate in self.allocators:
            results[name] = allocate()
            views[name] = adapter.to_host(results[name])
        self.compute([self.validated.canonical(name, view) for name, view in views.items()])
        if self.ordinal is not None:
            for name, result in results.items():
                adapter.assign(result, views[name])
        return results

"""Runs a call on arrays whose memory is at hand.

All that follows from shapes, strides, dtypes and settings is worked out once and remembered. A repeated
call reads a few attributes, allocates its results and launches.
"""

import functools
from typing import TYPE_CHECKING, Any

from cuflash import _checks, _gpu, _values
from cuflash._host import host_runner
from cuflash._problem import ArraySpec
from cuflash._settings import Settings
from cuflash._validate import Validated, label, validate

if TYPE_CHECKING:
    from cuflash._arrays._adapter import Adapter

Arrays = dict[str, Any]


def run(adapter: "Adapter", arrays: Arrays, settings: Settings) -> Arrays:
    """Each of `arrays` is the adapter's own kind, or the `host_values` of a small option."""
    call, values = prepared(adapter, arrays, settings)
    return call.run(arrays, values)


def prepared(adapter: "Adapter", arrays: Arrays, settings: Settings) -> tuple["Call", list[Any]]:
    """The call, and each array's address or host values."""
    native, locate = adapter.array_type, adapter.locate
    if len(arrays) == 3 and "k" in arrays:  # The commonest call is spared the loop.
        (q, q_address), (k, k_address), (v, v_address) = locate(arrays["q"]), locate(arrays["k"]), locate(arrays["v"])
        return prepare(adapter, settings, ("q", "k", "v"), q, k, v), [q_address, k_address, v_address]
    signatures: list[Any] = []
    values: list[Any] = []
    for array in arrays.values():
        signature, value = locate(array) if isinstance(array, native) else ((array.shape,), array)
        signatures.append(signature)
        values.append(value)
    return prepare(adapter, settings, tuple(arrays), *signatures), values


@functools.lru_cache(maxsize=1024)
def prepare(adapter: "Adapter", settings: Settings, names: tuple[str, ...], *signatures: Any) -> "Call":
    first = names[0]
    specs: dict[str, ArraySpec] = {}
    ordinals: dict[str, int | None] = {}
    for name, signature in zip(names, signatures, strict=True):
        if len(signature) == 1:
            specs[name] = ArraySpec.compact(signature[0], _values.SMALL_OPTIONS[name])._replace(on_host=True)
            continue
        specs[name], ordinals[name] = adapter.describe(name, signature)
        if ordinals[name] != ordinals[first]:
            here, there = ("the CPU" if ordinals[one] is None else f"GPU {ordinals[one]}" for one in (first, name))
            raise ValueError(f"{label(name)} must be on {label(first)}'s device, {here}, but it is on {there}")
    validated = validate(specs, settings, mirror_strides=adapter.mirrors_strides)
    ordinal = ordinals[first]
    if ordinal is None or settings.backend == "cpu":
        return _HostCall(adapter, validated, ordinal, adapter.prefers_gpu and settings.operation == "attention")
    return _DeviceCall(adapter, validated, ordinal)


class Call:
    def __init__(self, adapter: "Adapter", validated: Validated, ordinal: int | None) -> None:
        self.adapter, self.validated = adapter, validated
        specs = validated.arrays
        self.allocators = [(name, adapter.allocator(spec, ordinal)) for name, spec in validated.results.items()]
        self.checked = _checks.checked_names(validated)
        self.on_host = [name for name in self.checked if ordinal is None or specs[name].on_host]
        self.overwritten = validated.overwritten
        # For an overwritten array and another: their indices, and the distances at which their spans of memory meet.
        self.neighbours: list[tuple[int, int, int, int]] = []
        self.given = [name for name in specs if name not in validated.results]
        for name in self.overwritten:
            _values.check_distinct_elements(name, specs[name])
            index, (low, high) = self.given.index(name), _values.extent(specs[name])
            for other, spec in enumerate(map(specs.__getitem__, self.given)):
                if not spec.on_host and not (other <= index and self.given[other] in self.overwritten):
                    other_low, other_high = _values.extent(spec)
                    self.neighbours.append((index, other, low - other_high, high - other_low))
        if not self.checked:
            _checks.check_values({}, validated, strict=False)  # The shapes alone tell the positions.

    def run(self, arrays: Arrays, values: list[Any]) -> Arrays:
        raise NotImplementedError

    def claim(self, arrays: Arrays, addresses: list[Any]) -> Arrays:
        """The given arrays that the call writes to, once they are known to share no memory with the others."""
        for index, other, low, high in self.neighbours:
            if low < addresses[other] - addresses[index] < high:
                name, other_name, specs = self.given[index], self.given[other], self.validated.arrays
                if _values.share_memory(specs[name], specs[other_name], addresses[other] - addresses[index]):
                    raise ValueError(f"{name} must not overlap an input, but it shares memory with {label(other_name)}")
        claimed = {}
        for name in self.overwritten:
            claimed[name] = arrays[name]
            self.adapter.will_write(name, arrays[name])
        return claimed


class _DeviceCall(Call):
    """Kernels work on the arrays where they lie."""

    def __init__(self, adapter: "Adapter", validated: Validated, ordinal: int) -> None:
        super().__init__(adapter, validated, ordinal)
        self.ordinal, self.device = ordinal, adapter.device(ordinal)
        self.address, self.stream = adapter.address, adapter.stream
        self.plan = _gpu.plan(validated.problem, self.device)
        self.constants = validated.constants
        size = self.plan.workspace_bytes
        self.workspace = adapter.workspace(size, ordinal) if size else None
        on_host = [(i, name, spec) for i, (name, spec) in enumerate(validated.arrays.items()) if spec.on_host]
        self.host_shapes = [(i, spec.shape) for i, _, spec in on_host]
        # One position for the whole call is a setting, like the window; anything more is data.
        self.uncapturable = [
            name
            for _, name, spec in on_host
            if name in _values.LENGTHS + _values.TABLES
            or (name in _values.POSITIONS and max(spec.shape, default=1) > 1)
        ]

    def run(self, arrays: Arrays, values: list[Any]) -> Arrays:
        address, stream = self.address, self.stream(self.ordinal)
        if self.host_shapes:
            self._check_values(arrays, stream)
            for index, shape in self.host_shapes:
                values[index] = values[index].reshape(shape)
        elif self.checked and _values.checks_device_values():
            self._check_values(arrays, stream)
        results = self.claim(arrays, values) if self.overwritten else {}
        for name, allocate in self.allocators:
            results[name] = result = allocate()
            values.append(address(result))
        if self.constants:
            values += self.constants
        if self.workspace is None:
            self.plan.launch(values, 0, stream)
        else:
            workspace = self.workspace()  # The allocator reuses it only for later work on this stream.
            self.plan.launch(values, address(workspace), stream)
        return results

    def _check_values(self, arrays: Arrays, stream: int) -> None:
        if self.uncapturable and self.device.capturing(stream):
            raise ValueError(
                f"{label(self.uncapturable[0])} is on the host, so the CUDA graph being captured would freeze its "
                f"values; give it as an array on {label(self.given[0])}'s GPU"
            )
        if self.checked:
            known = {name: arrays[name] for name in self.on_host}
            strict = _values.checks_device_values() and not self.device.capturing(stream)
            if strict:
                known |= {name: self.adapter.to_host(arrays[name]) for name in self.checked if name not in known}
            _checks.check_values(known, self.validated, strict=strict)


class _HostCall(Call):
    """The work is done on NumPy views of the arrays, or on copies if they live on a GPU."""

    def __init__(self, adapter: "Adapter", validated: Validated, ordinal: int | None, prefer_gpu: bool) -> None:
        super().__init__(adapter, validated, ordinal)
        self.ordinal = ordinal
        self.compute = host_runner(validated.problem, prefer_gpu=prefer_gpu)

    def run(self, arrays: Arrays, values: list[Any]) -> Arrays:
        adapter, specs, strict = self.adapter, self.validated.arrays, _values.checks_device_values()
        views = {name: array if specs[name].on_host else adapter.to_host(array) for name, array in arrays.items()}
        known = {name: views[name] for name in (self.checked if strict else self.on_host)}
        _checks.check_values(known, self.validated, strict=strict)
        results = self.claim(arrays, values)
        for name, allocate in self.allocators:
            results[name] = allocate()
            views[name] = adapter.to_host(results[name])
        self.compute(self.validated.views(views))
        if self.ordinal is not None:
            for name, result in results.items():
                adapter.assign(result, views[name])
        return results

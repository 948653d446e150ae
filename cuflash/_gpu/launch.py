"""A plan: kernels whose parameters are filled in but for the addresses. This is all that a repeated call runs."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuflash._gpu import params
from cuflash._gpu.driver import Device, TensorMapLayout
from cuflash._gpu.source import Program
from cuflash._problem import ArraySpec

WORKSPACE = -1
MAX_BLOCKS = 2**31 - 1


class Operand(NamedTuple):
    """An array that lies `offset` bytes after a call's `source`th value, or into the workspace."""

    spec: ArraySpec
    source: int
    offset: int = 0


class Launch:
    """One kernel. Fill in `params`, and bind the fields that hold addresses."""

    def __init__(self, device: Device, program: Program, blocks: int) -> None:
        if blocks > MAX_BLOCKS:
            raise ValueError(f"the call needs {blocks} blocks, and the GPU takes at most {MAX_BLOCKS}; split the batch")
        self._device, self._kernel, self.blocks = device, device.load(program), blocks
        # Tensor maps make the C++ structure start and end on multiples of 64 bytes.
        storage = np.zeros(ctypes.sizeof(program.params) // 8 + 16, np.uint64)
        storage = storage[-storage.ctypes.data % 64 // 8 :]
        self.params: Any = program.params.from_buffer(storage.data)
        self._words = storage.data
        self._argument = ctypes.c_void_p(ctypes.addressof(self.params))
        self._arguments = ctypes.addressof(self._argument)
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[tuple[Callable[[int], None], int, int]] = []
        self._mapped: list[int] = []  # where the maps point now; allocators often give the same addresses again
        self._schedule: params.Schedule | None = None

    def bind(self, owner: ctypes.Structure, field: str, operand: Operand) -> None:
        offset = ctypes.addressof(owner) + getattr(type(owner), field).offset - ctypes.addressof(self.params)
        self._pointers.append((offset // 8, operand.source, operand.offset))

    def bind_tensor_map(self, field: ctypes.Structure, layout: TensorMapLayout, operand: Operand) -> None:
        self._maps.append((self._device.tensor_map(ctypes.addressof(field), layout), operand.source, operand.offset))
        self._mapped.append(-1)

    def bind_ticket_counter(self, schedule: params.Schedule) -> None:
        self._schedule = schedule

    def run(self, values: list[Any], stream: int) -> None:
        words, mapped = self._words, self._mapped
        for word, source, offset in self._pointers:
            words[word] = values[source] + offset
        for index, (point_at, source, offset) in enumerate(self._maps):
            if (address := values[source] + offset) != mapped[index]:
                point_at(address)
                mapped[index] = address
        if self._schedule is not None:
            self._schedule.counter = self._device.ticket_counter(stream)
        self._kernel(self.blocks, self._arguments, stream)


class Upload(Launch):
    """Writes the host array that is a call's `source`th value to `destination`."""

    def __init__(self, device: Device, source: int, destination: Operand) -> None:
        super().__init__(device, Program("upload", params.Upload, {}, threads=128), blocks=1)
        self.bind(self.params, "destination", destination)
        self._source, self._payload = source, np.frombuffer(self.params.words, np.uint64)

    def run(self, values: list[Any], stream: int) -> None:
        words = values[self._source].reshape(-1).view(np.uint64)
        for first in range(0, words.size, params.UPLOAD_WORDS):
            part = words[first : first + params.UPLOAD_WORDS]
            self.params.first, self.params.count, self._payload[: part.size] = first, part.size, part
            super().run(values, stream)


class Plan:
    def __init__(self, device: Device, launches: Sequence[Launch], inline: Sequence[int], workspace_bytes: int) -> None:
        """`inline` lists the values that are one number on the host, which travels in place of an address."""
        self.workspace_bytes = workspace_bytes
        self._device, self._inline = device, inline
        self._launches = [launch for launch in launches if launch.blocks > 0]
        self._lock = threading.Lock()

    def launch(self, values: Sequence[Any], workspace: int, stream: int) -> None:
        """Takes an address for each of the problem's arrays, or a NumPy array for those on the host."""
        values = [*values, workspace]
        for source in self._inline:
            values[source] = values[source].view(np.uint64).item()
        previous = self._device.enter()
        try:
            with self._lock:
                for launch in self._launches:
                    launch.run(values, stream)
        finally:
            self._device.leave(previous)

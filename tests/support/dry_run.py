"""Calls that are validated, planned and launched on a card that checks the driver's limits and runs nothing."""

import ctypes

import emulator
import numpy as np

from cuflash import _arrays
from cuflash._arrays._numpy import NumPyAdapter
from cuflash._host import numpy_dtype


class IdleDevice(emulator.EmulatedDevice):
    """`programs` has what would be compiled."""

    def __init__(self, architecture=90):
        super().__init__(architecture, multiprocessors=132)
        self.programs = {}

    def preload(self, programs):
        for program in programs:
            self.load(program)

    def load(self, program):
        self.programs.setdefault(repr(program), program)
        assert program.shared_bytes <= self.shared_bytes, program
        assert ctypes.sizeof(program.params) <= 4096, program

        def launch(blocks, params, stream):
            assert 0 < blocks < 2**31, blocks

        return launch


class DryRun(NumPyAdapter):
    """A framework on that card. Its results take no memory, so they may have any size."""

    name = "dry"

    def __init__(self, architecture=90):
        self.card, self.array_type = IdleDevice(architecture), type("DryArray", (np.ndarray,), {})
        _arrays.register(self.array_type, self)

    def own(self, value):
        """Anything but NumPy arrays, and sequences of them, passes unchanged."""
        if type(value) in (tuple, list):
            return type(value)(map(self.own, value))
        return value.view(self.array_type) if type(value) is np.ndarray else value

    def on_gpu(self, array):
        return True

    def describe(self, name, signature):
        return super().describe(name, signature)[0], 0

    def allocator(self, spec, ordinal):
        if np.prod(spec.shape, dtype=float) > 2**56:  # more than NumPy can describe
            spec = spec._replace(shape=())
        array = self.own(np.broadcast_to(np.zeros((), numpy_dtype(spec.dtype)), spec.shape))
        return array.view

    def device(self, ordinal):
        return self.card

    def stream(self, ordinal):
        return 0

    def assign(self, array, values):
        pass

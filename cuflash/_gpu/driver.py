"""One GPU: all that the launch layer asks of CuPy and the CUDA driver."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cuflash._errors import BackendError
from cuflash._gpu import compiler
from cuflash._gpu.source import Program

OLDEST_ARCHITECTURE = 75
TICKET_COUNTERS = 16384
_EARLY_START_DRIVER = 12030  # older ones cannot capture an early start in a graph


class TensorMapLayout(NamedTuple):
    """Five axes of 16-bit elements, innermost first. Boxes land in the 128-byte swizzle, padded with zeros."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all axes but the innermost, which is contiguous
    box: tuple[int, ...]


# Takes the number of blocks, the address of a pointer to the parameters, and the stream.
Kernel = Callable[[int, int, int], None]


class Device:
    """A card. Given an older `architecture` and its `shared_bytes`, it runs that card's PTX instead, for tests."""

    def __init__(self, ordinal: int, architecture: int | None = None, shared_bytes: int | None = None) -> None:
        supported = compiler.nvrtc().getSupportedArchs()
        import cupy

        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise BackendError(f"cuda-bindings cannot be imported ({error}): {compiler.INSTALL_HINT}") from error
        try:
            card = cupy.cuda.Device(ordinal)
            attributes, actual = card.attributes, int(card.compute_capability)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise BackendError(
                f"GPU {ordinal} cannot be used ({error}). It needs an NVIDIA driver at least as new as CuPy's CUDA: "
                f"{compiler.INSTALL_HINT}"
            ) from error
        if actual < OLDEST_ARCHITECTURE:
            raise BackendError(f"GPU {ordinal} is an sm_{actual}; the kernels need Turing (sm_75) or newer")
        if actual not in supported:
            raise BackendError(f"This NVRTC is too old for GPU {ordinal}, an sm_{actual}: {compiler.INSTALL_HINT}")
        self.ordinal = ordinal
        self.architecture = architecture or actual
        self.multiprocessors: int = attributes["MultiProcessorCount"]
        self.shared_bytes: int = shared_bytes or attributes["MaxSharedMemoryPerBlockOptin"]
        self.l2_bytes: int = attributes["L2CacheSize"]
        self._target = f"compute_{architecture}" if architecture else compiler.target(actual)
        self._cupy, self._driver = cupy, driver
        self._context = int(_checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(ordinal)))))
        self._driver_version = int(_checked(driver.cuDriverGetVersion()))
        self._kernels: dict[str, tuple[Any, Any]] = {}
        self._counters: dict[tuple[int, ...], int] = {}
        self._lock = threading.Lock()

    def enter(self) -> int:
        """Makes this card's context current, and returns the one to hand to `leave`."""
        previous: int = self._cupy.cuda.driver.ctxGetCurrent()
        if previous != self._context:
            self._cupy.cuda.driver.ctxSetCurrent(self._context)
        return previous

    def leave(self, previous: int) -> None:
        if previous and previous != self._context:
            self._cupy.cuda.driver.ctxSetCurrent(previous)

    def preload(self, programs: Sequence[Program]) -> None:
        """Compiles those that are not cached. A module is never unloaded: a captured graph may still use it."""
        missing = [program for program in programs if repr(program) not in self._kernels]
        paths = compiler.build_all([program.source() for program in missing], self._target)
        for program, path in zip(missing, paths, strict=True):
            module = self._cupy.RawModule(path=str(path))
            function = module.get_function(program.name)
            function.max_dynamic_shared_size_bytes = program.shared_bytes
            self._kernels.setdefault(repr(program), (module, function))

    def load(self, program: Program) -> Kernel:
        if (key := repr(program)) not in self._kernels:
            self.preload([program])
        handle, threads, shared_bytes = self._kernels[key][1].kernel.ptr, program.threads, program.shared_bytes
        if program.starts_early and self.architecture >= 90 and self._driver_version >= _EARLY_START_DRIVER:
            return self._early_kernel(handle, threads, shared_bytes)
        launch = self._cupy.cuda.driver.launchKernel
        return lambda blocks, params, stream: launch(
            handle, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, params, 0
        )

    def _early_kernel(self, handle: int, threads: int, shared_bytes: int) -> Kernel:
        """Programmatic dependent launch, which CuPy does not offer. The plan's lock guards the configuration."""
        driver = self._driver
        attribute, config, function = driver.CUlaunchAttribute(), driver.CUlaunchConfig(), driver.CUfunction(handle)
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = threads, shared_bytes
        config.attrs, config.numAttrs = [attribute], 1

        def launch(blocks: int, params: int, stream: int) -> None:
            config.gridDimX, config.hStream = blocks, stream
            if (result := driver.cuLaunchKernelEx(config, function, params, 0))[0]:
                _checked(result)

        return launch

    def tensor_map(self, destination: int, layout: TensorMapLayout) -> Callable[[int], None]:
        """Writes a tensor map at host address `destination`, and returns a function that sets its array's address."""
        driver = self._driver
        encoded = _checked(
            driver.cuTensorMapEncodeTiled(
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                len(layout.extents),
                1 << 32,  # a placeholder
                [driver.cuuint64_t(extent) for extent in layout.extents],
                [driver.cuuint64_t(stride) for stride in layout.strides],
                [driver.cuuint32_t(extent) for extent in layout.box],
                [driver.cuuint32_t(1)] * len(layout.box),
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        ctypes.memmove(destination, encoded.getPtr(), 128)
        in_place, replace = driver.CUtensorMap(_ptr=destination), driver.cuTensorMapReplaceAddress

        def point_at(address: int) -> None:
            if (result := replace(in_place, address))[0]:
                _checked(result)

        return point_at

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        previous = self.enter()
        try:
            _checked(self._driver.cuMemcpyDtoDAsync(destination, source, size, stream))
        finally:
            self.leave(previous)

    def capturing(self, stream: int) -> bool:
        # The legacy default stream cannot be captured, and asking it would spoil another stream's capture.
        return stream > 1 and bool(self._cupy.cuda.runtime.streamIsCapturing(stream))

    def ticket_counter(self, stream: int) -> int:
        """Which of a kernel's counters a launch may use, or -1 if none is left.

        Launches share one only if they cannot overlap: those on one stream, or captured from one into one graph.
        """
        if stream <= 1:
            return 0
        if self.capturing(stream):
            key: tuple[int, ...] = (stream, int(self._driver.cuStreamGetCaptureInfo(stream)[2]))
        else:
            key = (int(_checked(self._driver.cuStreamGetId(stream))),)
        if key not in self._counters:
            with self._lock:
                if len(self._counters) + 1 >= TICKET_COUNTERS:
                    return -1
                self._counters.setdefault(key, len(self._counters) + 1)
        return self._counters[key]


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise BackendError(f"The CUDA driver failed with {result[0].name}")
    return result[-1]


@functools.cache
def device(ordinal: int) -> Device:
    return Device(ordinal)


@functools.cache
def usable() -> bool:
    """Whether a GPU, CuPy and NVRTC are all there."""
    try:
        device(0)
    except BackendError:
        return False
    return True

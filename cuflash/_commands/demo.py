"""Runs causal attention once for real: is it right, how long does it take, and how much memory?"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import cuflash
from cuflash import _gpu, reference
from cuflash._commands import info, measure
from cuflash._commands.measure import Measurement

_ERROR_LIMITS = {"float16": 1e-3, "float32": 1e-5}
_CHECKED_ROWS = 32


def run(backend: str, length: int | None) -> bool:
    """Whether the result is right."""
    automatic = backend == "auto"
    if automatic:
        # Named in the call, so that the backend which is printed is the one that ran.
        backend = "cpu" if not _gpu.usable() else "hopper" if _gpu.device(0).architecture == 90 else "portable"
    on_gpu = backend != "cpu"
    if on_gpu:
        _gpu.device(0)  # raises BackendError, with the fix
    dtype, shape = ("float16", (1, 16, length or 4096, 128)) if on_gpu else ("float32", (1, 8, length or 2048, 64))
    driver = info.find_driver()
    print(f"backend   {backend}" + (f", on {driver.cards[0]}" if on_gpu and driver else ""))
    print(f"problem   causal attention, {shape[2]} tokens, {shape[1]} heads of size {shape[3]}, {dtype}\n", flush=True)

    generator = np.random.default_rng(0)
    arrays = [generator.standard_normal(shape, np.float32).astype(dtype) for _ in "qkv"]
    rows, truth = _reference_rows(*arrays)

    def show(label: str, found: Measurement) -> float:
        # Row by row, or the first rows, which are the largest, would hide the errors of the others.
        error = float(np.mean(np.linalg.norm(found.out[:, :, rows] - truth, axis=-1) / np.linalg.norm(truth, axis=-1)))
        print(f"{label:38}{found.seconds * 1e3:9.2f} ms{found.peak_bytes / 2**20:10.1f} MiB{error:11.1e}", flush=True)
        return error

    def attend(q: Any, k: Any, v: Any) -> Any:
        return cuflash.attention(q, k, v, causal=True, layout="bhsd", backend=backend)

    print(f"{'':38}{'time':>12}{'peak memory':>14}{'error':>11}")
    ours = (measure.with_cupy if on_gpu else measure.with_numpy)(attend, arrays)
    error, limit = show("cuflash", ours), _ERROR_LIMITS[dtype]
    # cuflash needs no cuBLAS, so there may be nothing to multiply matrices with on the GPU.
    ways = {"torch": measure.standard_in_torch, "CuPy": measure.standard_in_cupy} if on_gpu else {}
    for way, standard in (ways | {"NumPy on the CPU": measure.standard_in_numpy}).items():
        try:
            show(f"standard attention, {way}", standard(arrays))
            break
        except Exception as failure:
            print(f"{f'standard attention, {way}':38}cannot run here ({type(failure).__name__})")

    right = error < limit and bool(np.isfinite(ours.out).all())
    print("\nPeak memory includes the output. The error is relative to the float64 reference,")
    print(f"on {len(rows)} rows of every head. cuflash's must be under {limit:g}: {'correct' if right else 'WRONG'}.")
    if automatic and not on_gpu:
        print(f"\n{info.advice(driver)}")
    return right


def _reference_rows(q: NDArray[Any], k: NDArray[Any], v: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Rows spread over the sequence, and their results. All rows would take the reference far longer than the rest."""
    rows = np.unique(np.linspace(0, q.shape[2] - 1, _CHECKED_ROWS).astype(int))
    visible = np.arange(k.shape[2]) <= rows[:, None]
    return rows, reference.attention(q[:, :, rows], k, v, mask=visible, layout="bhsd")

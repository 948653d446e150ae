"""One step of gradient descent through attention, with no autograd: `python -m examples.cupy_step`.

It runs in CuPy, or in NumPy where there is no GPU.
"""

from types import ModuleType

import numpy as np

import cuflash


def array_library() -> ModuleType:
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError):
        return np
    return cupy


def main(tokens: int = 1024) -> tuple[float, float]:
    library, generator = array_library(), np.random.default_rng(0)
    shape = (2, tokens, 4, 64)  # batch, tokens, heads, head size
    # Drawn by NumPy, since CuPy's generator needs cuRAND, which cuflash does not install.
    q, k, v, target = (library.asarray(generator.standard_normal(shape).astype(np.float16)) for _ in range(4))

    def loss(out: np.ndarray) -> float:
        return float(((out - target).astype(np.float32) ** 2).sum()) / 2

    out, lse = cuflash.attention(q, k, v, causal=True, return_lse=True)
    dout = out - target  # the loss's gradient
    dq, dk, dv = cuflash.attention_backward(dout, q, k, v, out, lse, causal=True)
    q, k, v = q - 0.2 * dq, k - 0.2 * dk, v - 0.2 * dv

    before, after = loss(out), loss(cuflash.attention(q, k, v, causal=True))
    print(f"in {library.__name__}, one step takes the loss from {before:.0f} to {after:.0f}")
    return before, after


if __name__ == "__main__":
    main()

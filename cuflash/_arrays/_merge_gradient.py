"""The backward pass of `merge`, in the elementwise operations that torch and JAX spell alike."""

import math
from collections.abc import Callable
from typing import Any

from cuflash._arrays import Arrays


def merge_gradients(
    library: Any, cast: Callable[[Any, Any], Any], parts: Arrays, dout: Any, dlse: Any, layout: str
) -> Arrays:
    """The gradient of each of `parts`: `out0`, `lse0`, `out1` and so on.

    The weights are worked out again from the parts, because the merged `lse` is rounded the more the larger it is.
    """
    working, heads_first = dlse.dtype, layout == "bhsd" and dout.ndim > 3

    def like_out(statistic: Any) -> Any:
        return (statistic if heads_first else statistic.swapaxes(-1, -2)).reshape(*dout.shape[:-1], 1)

    def like_lse(sums: Any) -> Any:
        return sums[None] if dout.ndim == 2 else sums if heads_first else sums.swapaxes(-1, -2)

    numbers, dout = range(len(parts) // 2), cast(dout, working)
    lses = library.stack([cast(parts[f"lse{number}"], working) for number in numbers])
    empty, top = lses == -math.inf, library.amax(lses, 0)
    weights = library.exp(lses - library.where(top == -math.inf, 0, top))
    weights = weights / library.where(top == -math.inf, 1, weights.sum(0))

    # An empty part's `out` may hold anything, and a loss on an `lse` of -inf may send back anything.
    outs = [library.where(like_out(empty[number]), 0, cast(parts[f"out{number}"], working)) for number in numbers]
    products = library.stack([like_lse((dout * out).sum(-1)) for out in outs])
    dlses = library.where(empty, 0, weights * (dlse + products - (weights * products).sum(0)))
    gradients = {f"out{number}": like_out(weights[number]) * dout for number in numbers}
    gradients |= {f"lse{number}": dlses[number] for number in numbers}
    return {name: cast(gradients[name], part.dtype) for name, part in parts.items()}

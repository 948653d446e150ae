"""The CPU backend: the kernels' tiled algorithm in NumPy, in memory linear in the sequence length.

`blocks` cuts a problem into sequences and heads that are worked on together, `tiles` gives every option its
meaning on one tile of scores, and `forward` and `backward` hold the two loops. `cache` has what `decode`
adds to the forward pass, and `append`.
"""

from collections.abc import Sequence

import numpy as np

from cuflash._cpu import cache
from cuflash._cpu.backward import backward
from cuflash._cpu.blocks import Array, Call
from cuflash._cpu.forward import forward
from cuflash._cpu.merge import merge
from cuflash._problem import Append, Decode, Merge, Problem


def run(problem: Problem | Append | Merge, values: Sequence[Array]) -> None:
    """Write the results among `values`, which has one array for each of `problem.arrays`."""
    arrays = dict(zip(problem.arrays, values, strict=True))
    # Infinities are part of the method, and a NaN in the input shows in the result, silently as on a GPU.
    with np.errstate(all="ignore"):
        if isinstance(problem, Append):
            cache.append(problem, arrays)
        elif isinstance(problem, Merge):
            merge(problem.parts, arrays)
        else:
            if isinstance(problem, Decode) and "cos" in arrays:
                arrays["q"] = cache.rotated_queries(problem, arrays)
            (backward if problem.backward else forward)(Call(problem, arrays))

"""The CPU backend: the kernels' tiled algorithm in NumPy, in memory linear in the sequence length.

`blocks` cuts a problem into sequences and heads that are worked on together, `tiles` gives every option its
meaning on one tile of scores, and `forward` and `backward` hold the two loops.
"""

from collections.abc import Sequence

import numpy as np

from cuflash._cpu.backward import backward
from cuflash._cpu.blocks import Array, Call
from cuflash._cpu.forward import forward
from cuflash._problem import Problem


def run(problem: Problem, values: Sequence[Array]) -> None:
    """Write the results among `values`, which has one array for each of `problem.arrays`."""
    # Infinities are part of the method, and a NaN in the input shows in the result, silently as on a GPU.
    with np.errstate(all="ignore"):
        (backward if problem.backward else forward)(Call(problem, values))

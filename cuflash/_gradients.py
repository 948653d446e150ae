"""The result of a backward pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Gradients:
    """What `attention_backward` returns. It unpacks as `dq, dk, dv`.

    Each gradient has its input's shape and dtype. `dbias` is None without `bias_grad=True`, and
    `dsinks` without `sinks`.
    """

    __module__ = "cuflash"

    dq: Any
    dk: Any
    dv: Any
    dbias: Any = None
    dsinks: Any = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.dq, self.dk, self.dv))

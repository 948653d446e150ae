"""The options that are plain Python values, checked and put in one form."""

import functools
import math
import numbers
import reprlib
import sys
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

LAYOUTS = ("bshd", "bhsd")
BACKENDS = ("auto", "hopper", "portable", "cpu")
# Python counts a bool as an integer, and NumPy a duration.
_NO_NUMBERS = (bool, np.timedelta64)
_REALS = (numbers.Real, ml_dtypes.bfloat16)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Settings(NamedTuple):
    scale: float | None
    layout: str
    window: tuple[int | None, int | None]  # `causal` is a right side of 0
    softcap: float | None
    dropout: float
    deterministic: bool
    backend: str
    return_lse: bool
    bias_grad: bool
    operation: str = "attention"  # or "decode", "append" or "merge"
    rotary_interleaved: bool = False
    num_splits: int | None = None
    batch_invariant: bool = False


def read_settings(window: Any = None, *others: Any, **named: Any) -> Settings:
    """Takes the arguments of `_check`, with a window for its sides. Those given by position are looked up faster."""
    arguments = ((None, None) if window is None else pair("window", window, "(left, right)")) + others
    if torch_is_compiling():
        return _check(*map(untraced, arguments), **{name: untraced(value) for name, value in named.items()})
    try:
        return _remembered(*arguments, **named)
    except (TypeError, ValueError):
        pass  # Perhaps only an unhashable value, which deserves a better message than the cache's.
    return _check(*arguments, **named)


def torch_is_compiling() -> bool:
    """torch.compile then traces the calling code, which has to keep away from caches."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def untraced(value: Any) -> Any:
    """torch.compile presents a NumPy scalar as an array without axes, whose dtype only torch can tell."""
    if not (isinstance(value, np.ndarray) and value.ndim == 0 and torch_is_compiling()):
        return value
    torch = sys.modules["torch"]
    tensor = torch.as_tensor(value)
    if tensor.dtype.is_floating_point:
        return float(value)
    return int(tensor) == 1 if tensor.dtype == torch.bool else int(tensor)


def pair(name: str, value: Any, form: str) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be a pair {form}, got {show(value)}")
    if len(value) != 2:
        raise ValueError(f"{name} must be a pair {form}, got {len(value)} items")
    return value[0], value[1]


def show(value: Any) -> str:
    """A value as an error message quotes it."""
    if value is None or isinstance(value, (numbers.Number, np.generic, str, list, tuple)):
        try:
            return reprlib.repr(value)
        except ValueError:
            return "an int with too many digits to print"
    return f"an object of type {type(value).__module__}.{type(value).__qualname__}".replace("builtins.", "")


def _check(
    left: Any,
    right: Any,
    causal: Any = False,
    scale: Any = None,
    layout: Any = "bshd",
    softcap: Any = None,
    dropout: Any = 0.0,
    deterministic: Any = False,
    backend: Any = "auto",
    return_lse: Any = False,
    bias_grad: Any = False,
    operation: Any = "attention",
    rotary_interleaved: Any = False,
    num_splits: Any = None,
    batch_invariant: Any = False,
) -> Settings:
    left, right = _window_side("left", left), _window_side("right", right)
    settings = Settings(
        scale=None if scale is None else _number("scale", scale),
        layout=choice("layout", layout, LAYOUTS),
        window=(left, 0 if _flag("causal", causal) else right),
        softcap=None if softcap is None else _number("softcap", softcap),
        dropout=_number("dropout", dropout),
        deterministic=_flag("deterministic", deterministic),
        backend=choice("backend", backend, BACKENDS),
        return_lse=_flag("return_lse", return_lse),
        bias_grad=_flag("bias_grad", bias_grad),
        operation=operation,
        rotary_interleaved=_flag("rotary_interleaved", rotary_interleaved),
        num_splits=_splits(num_splits),
        batch_invariant=_flag("batch_invariant", batch_invariant),
    )
    if settings.batch_invariant and num_splits is not None:
        raise ValueError(
            f"batch_invariant=True fixes the splits itself, so num_splits must be None, got {show(num_splits)}"
        )
    if settings.softcap is not None and settings.softcap <= 0:
        raise ValueError(f"softcap must be above 0, or None for no cap, got {softcap}")
    if not 0 <= settings.dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
    return settings


# Typed, because 1, 1.0 and True are equal as keys but not equally valid.
_remembered = functools.lru_cache(maxsize=256, typed=True)(_check)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, (numbers.Integral, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {show(value)}")
    return bool(value)


def _number(name: str, value: Any) -> float:
    if isinstance(value, _NO_NUMBERS) or not isinstance(value, _REALS):
        raise TypeError(f"{name} must be a Python or NumPy number, got {show(value)}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not abs(number) <= _FLOAT32_MAX:
        raise ValueError(f"{name} must be finite in float32, got {show(value)}")
    return number


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {show(value)}")
    return str(value)


def _splits(value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, _NO_NUMBERS) or not isinstance(value, numbers.Integral):
        raise TypeError(f"num_splits must be an int or None, got {show(value)}")
    if int(value) < 1:
        raise ValueError(f"num_splits must be at least 1, or None to have it chosen, got {show(int(value))}")
    return int(value)


def _window_side(side: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, _NO_NUMBERS) or not isinstance(value, numbers.Integral):
        raise TypeError(f"window's {side} side must be an int or None, got {show(value)}")
    if int(value) < 0:
        raise ValueError(f"window's {side} side must be at least 0, got {show(int(value))}; an open side is None")
    return int(value)

"""Exact FlashAttention for CuPy, NumPy, torch, JAX and any other DLPack array."""

from cuflash import reference as reference
from cuflash._api import attention, attention_backward
from cuflash._cache_api import append, decode, merge
from cuflash._errors import BackendError
from cuflash._gradients import Gradients

__version__ = "0.1.0"
__all__ = ["BackendError", "Gradients", "__version__", "append", "attention", "attention_backward", "decode", "merge"]

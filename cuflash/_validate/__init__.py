"""From the shapes and dtypes of a call's arrays to its problem, or to an error that names the cause."""

from cuflash._settings import Settings
from cuflash._validate import attention, cache, merge
from cuflash._validate.common import Specs, Validated, label

__all__ = ["Validated", "label", "validate"]
_OTHERS = {"decode": cache.validate_decode, "append": cache.validate_append, "merge": merge.validate}


def validate(given: Specs, settings: Settings, *, mirror_strides: bool = False) -> Validated:
    """With `mirror_strides`, dq, dk and dv keep their inputs' order of axes in memory; else results are compact."""
    if settings.operation == "attention":
        return attention.validate(given, settings, mirror_strides)
    return _OTHERS[settings.operation](given, settings)

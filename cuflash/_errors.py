"""The one exception that cuflash defines."""


class BackendError(RuntimeError):
    """The GPU, its driver, CuPy or NVRTC is missing or unfit. The message names the fix."""

    __module__ = "cuflash"

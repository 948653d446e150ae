"""The launch layer. It takes addresses, strides and a stream, knows no framework, and never allocates or waits."""

from cuflash._gpu.driver import Device, device, usable

__all__ = ["Device", "device", "usable"]

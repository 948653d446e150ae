"""The launch layer. It takes addresses, strides and a stream, knows no framework, and never allocates or waits."""

from cuflash._gpu.driver import Device, device, usable
from cuflash._gpu.launch import Plan
from cuflash._gpu.planner import plan

__all__ = ["Device", "Plan", "device", "plan", "usable"]

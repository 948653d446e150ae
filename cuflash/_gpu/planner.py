"""From a problem to its plan."""

from cuflash._gpu import cache, head_shares, hopper, merging, passes, portable
from cuflash._gpu.builder import Builder
from cuflash._gpu.driver import Device
from cuflash._gpu.launch import Plan
from cuflash._problem import Append, Decode, Merge, Problem


def plan(problem: Problem | Append | Merge, device: Device) -> Plan:
    """Compiles whatever the problem needs. Keep the result: it serves every call with the same problem."""
    previous = device.enter()
    try:
        if isinstance(problem, Merge):
            return merging.plan(problem, device)
        if isinstance(problem, Append):
            return cache.plan_append(problem, device)
        return _plan_attention(problem, device)
    finally:
        device.leave(previous)


def _plan_attention(problem: Problem, device: Device) -> Plan:
    refusal = hopper.refusal(problem, device)
    if refusal and problem.backend == "hopper":
        raise ValueError(f'backend="hopper" {refusal}; backend="auto" serves every call')
    family = portable if refusal or problem.backend == "portable" else hopper

    builder = Builder(problem, device)
    if builder.features.has_range:
        passes.summarize_ranges(builder)
    if builder.features.has_mask:
        passes.summarize_mask(builder)
    if isinstance(problem, Decode):
        cache.decode(builder, problem, prefers_hopper=family is hopper)
    elif problem.backward:
        with head_shares.shared_out(builder):
            family.backward(builder)
    else:
        family.forward(builder)
    if "dbias" in problem.arrays:
        portable.bias_gradient(builder)
    if "dsinks" in problem.arrays:
        if problem.dtype == "float16":
            portable.refine_deltas(builder)
        passes.sink_gradient(builder)
    return builder.finish()

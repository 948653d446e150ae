"""Plans a problem for a card that is not there, to get at the programs that it would compile."""

import re

from cuflash import _gpu
from cuflash._gpu import compiler
from cuflash._problem import ArraySpec, Problem

SHARED_BYTES = {75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}


class OfflineDevice:
    multiprocessors = 132
    l2_bytes = 50 << 20

    def __init__(self, architecture):
        self.architecture, self.shared_bytes = architecture, SHARED_BYTES[architecture]
        self.programs = []

    def load(self, program):
        self.programs.append(program)

    def tensor_map(self, destination, layout):
        pass

    def enter(self):
        pass

    def leave(self, previous):
        pass


def problem(head_size, value_size=None, dtype="bfloat16", backward=False, given=(), **options):
    """A call with 300 tokens and the option arrays named in `given`."""
    batch = () if "cu_seqlens_q" in given else (2,)
    scoring, weighing = (
        ArraySpec.compact((*batch, 300, 4, size), dtype) for size in (head_size, value_size or head_size)
    )
    real = "float64" if dtype == "float64" else "float32"
    arrays = {"q": scoring, "k": scoring, "v": weighing, "out": weighing}
    arrays["lse"] = ArraySpec.compact((*batch, 4, 300), real)
    if backward:
        arrays |= {"dout": weighing, "dq": scoring, "dk": scoring, "dv": weighing}
    known = {
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ((3,), "int32")),
        **dict.fromkeys(("range_start", "range_stop"), ((*batch, 300), "int32")),
        **dict.fromkeys(("bias", "dbias"), ((1, 4, 300, 300), dtype)),
        **dict.fromkeys(("sinks", "dsinks"), ((4,), real)),
        "mask": ((2, 1, 300, 300), "bool"),
        "alibi_slopes": ((1, 4), real),
        "seed": ((), "int64"),
    }
    return Problem(arrays | {name: ArraySpec.compact(*known[name]) for name in given}, 0.125, **options)


def programs(problem, architecture=90):
    device = OfflineDevice(architecture)
    _gpu.plan(problem, device)
    return device.programs


def complaints(report):
    """The lines of a compiler's report that tell of spills, local memory, lost speed or warnings."""
    pattern = r"\b[1-9]\d* bytes (spill|stack frame)|Performance Loss|\(C75\d\d\)|warning"
    return [line.strip() for line in report.splitlines() if re.search(pattern, line)]


def build(program, architecture=90):
    return compiler.build(program.source(), compiler.target(architecture))

"""Plans a problem for a card that is not there, to get at the programs that it would compile."""

import re

from cuflash import _gpu
from cuflash._gpu import compiler
from cuflash._problem import Append, ArraySpec, Decode, Merge, Problem

SHARED_BYTES = {75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}


class OfflineDevice:
    multiprocessors = 132
    l2_bytes = 50 << 20

    def __init__(self, architecture):
        self.architecture, self.shared_bytes = architecture, SHARED_BYTES[architecture]
        self.programs = []

    def preload(self, programs):
        self.programs += [program for program in programs if program not in self.programs]

    def load(self, program):
        self.preload([program])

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


def decode_problem(
    head_size, value_size=None, dtype="bfloat16", tokens=1, group=4, page_size=16, given=(), kv_heads=2, **options
):
    """Two sequences, dense if `page_size` is None. With "k_scale" `given`, the cache is fp8."""
    rows = (2 * tokens,) if "cu_seqlens_q" in given else (2, tokens)
    sizes = head_size, value_size or head_size
    q, out = (ArraySpec.compact((*rows, kv_heads * group, size), dtype) for size in sizes)
    arrays = {"q": q, "out": out, "kv_lens": ArraySpec.compact((2,), "int32")}
    return Decode(arrays | _cache_arrays(rows, sizes, dtype, page_size, given, kv_heads), 0.125, **options)


def append_problem(head_size, value_size=None, dtype="bfloat16", page_size=16, given=(), **options):
    rows, sizes = (6,) if "cu_seqlens" in given else (2, 3), (head_size, value_size or head_size)
    new_k, new_v = (ArraySpec.compact((*rows, 2, size), dtype) for size in sizes)
    arrays = {"new_k": new_k, "new_v": new_v, "start": ArraySpec.compact((2,), "int32")}
    return Append(arrays | _cache_arrays(rows, sizes, dtype, page_size, given), **options)


def merge_problem(head_size, dtypes=("bfloat16", "bfloat16")):
    """One part for each of `dtypes`. The result has the first's."""
    arrays = {}
    for suffix, dtype in (*enumerate(dtypes), ("", dtypes[0])):
        arrays[f"out{suffix}"] = ArraySpec.compact((2, 300, 4, head_size), dtype)
        arrays[f"lse{suffix}"] = ArraySpec.compact((2, 4, 300), "float64" if dtype == "float64" else "float32")
    return Merge(arrays, len(dtypes))


def _cache_arrays(rows, sizes, dtype, page_size, given, kv_heads=2):
    """Naming "cos" brings "sin" along, and "k_scale" brings "v_scale"."""
    slots, stored = (64, page_size) if page_size else (2, 1000), "uint8" if "k_scale" in given else dtype
    known = {
        **{name: ((*slots, kv_heads, size), stored) for name, size in zip("kv", sizes, strict=True)},
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens"), ((3,), "int32")),
        **dict.fromkeys(("range_start", "range_stop", "positions"), (rows, "int32")),
        **dict.fromkeys(("cos", "sin"), ((1000, sizes[0] // 2), "float32")),
        **dict.fromkeys(("k_scale", "v_scale"), ((kv_heads,), "float32")),
        "block_table": ((2, 32), "int32"),
        "draft_mask": ((2, rows[-1], rows[-1]), "bool"),
        "alibi_slopes": ((1, 1), "float32"),
    }
    implied = {"block_table": page_size, "sin": "cos" in given, "v_scale": "k_scale" in given}
    names = ["k", "v", *given, *(name for name, wanted in implied.items() if wanted)]
    return {name: ArraySpec.compact(*known[name]) for name in names}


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

"""How long a first call takes with an empty kernel cache, and that a second process compiles nothing."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import cuflash
from benchmarks.report import Report
from cuflash._gpu import compiler

SHAPE = (1, 1024, 8, 128)


def run(report: Report, backend: str) -> None:
    columns = {"process": ("<8", ""), "stage": ("<5", ""), "seconds": (">8", ".3f"), "compiled": (">9", "d")}
    report.table("first_call", f"The first causal call from CuPy, on float16 {SHAPE}", columns)
    with tempfile.TemporaryDirectory() as cache:
        for process in ("first", "second"):
            child = subprocess.run(
                [sys.executable, "-m", __name__, backend],
                cwd=Path(__file__).parent.parent,
                # NVRTC keeps a cache too, in the driver's folder, which would make the first process look fast.
                env=os.environ | {"CUFLASH_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"},
                capture_output=True,
                text=True,
            )
            if child.returncode:
                raise RuntimeError(f"the {process} process failed:\n{child.stderr[-1500:]}")
            rows = json.loads(child.stdout.splitlines()[-1])
            for row in rows:
                report.row(process=process, **row)
            if any(bool(row["compiled"]) != (process == "first") for row in rows):
                raise AssertionError("the first process must compile, and the second must not")


def _first_calls(backend: str) -> list[dict[str, Any]]:
    import cupy

    q = cupy.asarray(np.ones(SHAPE, np.float16))  # also starts CUDA, which is not part of the call
    rows = []

    def timed(stage: str, call: Callable[[], Any]) -> Any:
        with mock.patch.object(compiler, "build", wraps=compiler.build) as build:
            start = time.perf_counter()
            result = call()
            cupy.cuda.get_current_stream().synchronize()
            rows.append({"stage": stage, "seconds": time.perf_counter() - start, "compiled": build.call_count})
        return result

    out, lse = timed("fwd", lambda: cuflash.attention(q, q, q, causal=True, return_lse=True, backend=backend))
    timed("bwd", lambda: cuflash.attention_backward(q, q, q, q, out, lse, causal=True, backend=backend))
    return rows


if __name__ == "__main__":
    print(json.dumps(_first_calls(sys.argv[1])))

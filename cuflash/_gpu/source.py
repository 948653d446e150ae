"""A kernel's variant, and the one string of CUDA source that it stands for."""

import ctypes
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cuflash._gpu import schema

_PACKAGE = Path(__file__).parent.parent
# A wheel has the sources inside the package, a checkout beside it.
SOURCES = _PACKAGE / "cuda_src" if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent / "cuda_src"
_INCLUDE = re.compile(r'#include "(.+)"')

Constant = bool | int | str


@dataclass(frozen=True)
class Program:
    """One variant of `kernels/<name>.cu`, whose entry point is `name` and takes one `params` by value.

    A constant `tile_rows` is `kTileRows` in the source; a string names a type, so `element` is `Element`.
    """

    name: str
    params: type[ctypes.Structure]
    constants: Mapping[str, Constant]
    threads: int
    shared_bytes: int = 0
    wgmma_widths: frozenset[int] = field(default_factory=frozenset)
    starts_early: bool = False  # the kernel calls `wait_for_previous_kernel` of ptx/grid.cuh
    cluster_blocks: int = 1  # for more, the entry point is declared `IN_CLUSTERS`; see ptx/cluster.cuh

    def source(self, roots: Sequence[Path] = (SOURCES,)) -> str:
        """The kernel with its includes written out, each from the first of `roots` that has it."""
        generated = {
            "generated/variant.cuh": '#include "ptx/types.cuh"\n' + schema.declare(self.params) + self._constants(),
            "generated/wgmma.cuh": "".join(
                _wgmma(str(self.constants.get("factor") or self.constants["element"]), n)
                for n in sorted(self.wgmma_widths)
            ),
        }
        seen: set[str] = set()

        def expand(path: str) -> str:
            if path in seen:
                return ""
            seen.add(path)
            if (text := generated.get(path)) is None:
                text = next(root / path for root in roots if (root / path).exists()).read_text(encoding="utf-8")
            lines = [f'#line 1 "{path}"']
            for number, line in enumerate(text.splitlines(), 1):
                if included := _INCLUDE.match(line):
                    line = f'{expand(included[1])}\n#line {number + 1} "{path}"'
                lines.append("" if line == "#pragma once" else line)
            return "\n".join(lines)

        return expand(f"kernels/{self.name}.cu") + "\n"

    def _constants(self) -> str:
        clusters = f"__cluster_dims__({self.cluster_blocks}, 1, 1)" if self.cluster_blocks > 1 else ""
        lines = [f"#define IN_CLUSTERS {clusters}\n"]
        sizes = {"threads": self.threads, "shared_bytes": self.shared_bytes, "cluster_blocks": self.cluster_blocks}
        for name, value in {**sizes, **self.constants}.items():
            title = name.title().replace("_", "")
            if isinstance(value, str):
                lines.append(f"using {title} = {value};\n")
            else:
                lines.append(f"constexpr {type(value).__name__} k{title} = {str(value).lower()};\n")
        return "".join(lines)


def _wgmma(element: str, columns: int) -> str:
    """The specialisation that `ptx/wgmma.cuh` describes."""
    count = columns // 2
    kind = {"float16": "f16", "bfloat16": "bf16"}[element]
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}"
    accumulators = ",".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"+f"(d[{index}])' for index in range(count))

    def statement(operands: str, *inputs: str) -> str:
        filled = operands.format(*(f"%{count + 1 + index}" for index in range(len(inputs))))
        text = f"{{.reg .pred p; setp.ne.b32 p, %{count}, 0; {instruction} {{{accumulators}}}, {filled};}}"
        return f'asm volatile("{text}" : {outputs} : "r"(int(accumulate)), {", ".join(inputs)});'

    transposes = '"n"(int(kTransposeA))', '"n"(int(kTransposeB))'
    registers = (f'"r"(a[{index}])' for index in range(4))
    from_shared = statement("{}, {}, p, 1, 1, {}, {}", '"l"(a)', '"l"(b)', *transposes)
    from_registers = statement("{{{},{},{},{}}}, {}, p, 1, 1, {}", *registers, '"l"(b)', transposes[1])
    return f"""
template <>
struct Wgmma<{element}, {columns}> {{
  template <bool kTransposeA, bool kTransposeB>
  static DEVICE void from_shared(float (&d)[{count}], u64 a, u64 b, bool accumulate) {{ {from_shared} }}
  template <bool kTransposeB>
  static DEVICE void from_registers(float (&d)[{count}], const u32 (&a)[4], u64 b, bool accumulate) {{
    {from_registers}
  }}
}};
"""

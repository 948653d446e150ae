"""Draws the results that `python -m benchmarks --json FILE` wrote: python -m benchmarks.plot FILE IMAGE"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_ENTRANTS = {
    "cuflash": ("cuflash", "#d9480f"),
    "fa4": ("FlashAttention-4", "#1c7ed6"),
    "cudnn": ("cuDNN", "#495057"),
    "fa2": ("FlashAttention-2", "#adb5bd"),
    "efficient": ("torch's memory-efficient", "#74b816"),
}
_STAGES = {"fwd": "Forward", "bwd": "Backward"}


def draw(results: dict[str, Any]) -> Figure:
    """One row of bars for each pass, with every case and entrant that was timed."""
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    panels = figure.subplots(len(_STAGES), sharex=True)
    cases = list(dict.fromkeys(row["case"] for row in results["peers"]))
    for panel, (stage, title) in zip(panels, _STAGES.items(), strict=True):
        rows = [row for row in results["peers"] if row["stage"] == stage]
        names = [name for name in _ENTRANTS if any(name in row for row in rows)]
        width = 0.84 / max(len(names), 1)
        for place, name in enumerate(names):
            timed, shift = [row for row in rows if name in row], (place - (len(names) - 1) / 2) * width
            label, colour = _ENTRANTS[name]
            positions = [cases.index(row["case"]) + shift for row in timed]
            panel.bar(positions, [row[name] for row in timed], width, label=label, color=colour, zorder=2)
        panel.set(ylabel=f"{title}, TFLOP/s", xlim=(-0.6, len(cases) - 0.4))
        panel.grid(axis="y", color="#e9ecef")
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xticks(range(len(cases)), cases, rotation=50, ha="right", rotation_mode="anchor")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=5, frameon=False)
    figure.suptitle(results["device"], x=0.01, ha="left")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    draw(json.loads(options.results.read_text())).savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()

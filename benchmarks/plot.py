"""Draws the results that `python -m benchmarks --json FILE` wrote: python -m benchmarks.plot FILE FOLDER"""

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


def throughput(results: dict[str, Any]) -> Figure:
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


def memory(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    panel, rows = figure.subplots(), results["memory"]
    for column, style in {"standard_mib": ("standard attention", "#495057"), "peak_mib": _ENTRANTS["cuflash"]}.items():
        measured = [row for row in rows if row.get(column)]
        points = [row["tokens"] for row in measured], [row[column] for row in measured]
        panel.loglog(*points, "o-", label=style[0], color=style[1])
    panel.set_xticks([row["tokens"] for row in rows], [f"{row['tokens'] // 1024}k" for row in rows])
    panel.set(xlabel="Tokens", ylabel="Peak MiB, forward + backward")
    panel.minorticks_off()
    panel.grid(color="#e9ecef")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    plots = [draw for part, draw in {"peers": throughput, "memory": memory}.items() if part in results]
    if not plots:
        parser.error(f"{options.results} has no results of the parts `peers` and `memory`")
    options.folder.mkdir(parents=True, exist_ok=True)
    for draw in plots:
        draw(results).savefig(image := options.folder / f"{draw.__name__}.png", dpi=110)
        print(image)


if __name__ == "__main__":
    main()

"""Draw contours on a scan."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from couchside.geometry import Volume, bounding_box
from couchside.structures import Structure

_SLICES = 4


def draw_contours(rows: Sequence[tuple[str, Volume, Sequence[Structure]]], path: Path) -> None:
    """Save a picture with one row of axial slices for each (title, scan, structures)."""
    figure = Figure(figsize=(12, 3.5 * len(rows) + 0.7), facecolor="black", layout="constrained")
    colours = {}
    for panel, (title, scan, structures) in zip(
        figure.subfigures(len(rows), squeeze=False)[:, 0], rows, strict=True
    ):
        panel.set_facecolor("black")
        panel.suptitle(title, color="white", x=0.01, ha="left", parse_math=False)
        loops = [(s, scan.grid.to_index(loop)) for s in structures for loop in s.loops]
        heights = [index[0, 2] for _, index in loops]
        planes = np.rint(np.percentile(heights, np.linspace(22, 72, _SLICES))).astype(int)
        rows_shown, columns_shown = bounding_box((scan.array[planes] > -300).any(0), 6)
        for axes, plane in zip(panel.subplots(1, _SLICES), planes, strict=True):
            axes.imshow(scan.array[plane], cmap="gray", vmin=-400, vmax=800)
            for structure, index in loops:
                if round(index[0, 2]) == plane:
                    colour = colours[structure.name.replace("~", "")] = "#" + bytes(structure.colour).hex()
                    axes.fill(*index[:, :2].T, fill=False, edgecolor=colour, linewidth=1.1)
            axes.set(xlim=(columns_shown.start, columns_shown.stop), ylim=(rows_shown.stop, rows_shown.start))
            axes.set_axis_off()
    handles = [Line2D([], [], color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=7, labelcolor="white", frameon=False)
    figure.savefig(path, dpi=100)

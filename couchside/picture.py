"""Draw contours on a scan."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.spatial import KDTree

from couchside.geometry import Array, Grid, Volume, bounding_box
from couchside.report import StructureReport
from couchside.structures import Structure

_SLICES = 4
_ROOM_MM = 25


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


def expected_error_mm(doubts: Array, points: Array) -> Array:
    """Spread the predictor's errors, rows of a surface point and its mm, to any points of that surface."""
    gaps, nearest = KDTree(doubts[:, :3]).query(points, k=4)
    return np.asarray(np.average(doubts[nearest, 3], axis=-1, weights=1 / (gaps + 1) ** 2))


def draw_doubts(
    name: str, entry: StructureReport, scan: Volume, loops: Sequence[Array], doubts: Array, path: Path
) -> None:
    """Save a structure's most doubtful slices, with its outline coloured by the error expected there."""
    figure = Figure(figsize=(4 * len(entry.doubtful_slices) + 1, 4.8), layout="constrained")
    figure.suptitle(f"{name}: {'; '.join(entry.reasons)}", parse_math=False, wrap=True)
    panels = figure.subplots(1, len(entry.doubtful_slices), squeeze=False)[0]
    index, room = scan.grid.to_index(np.concatenate(loops))[:, :2], _ROOM_MM / scan.grid.spacing_mm[:2]
    for axes, plane in zip(panels, entry.doubtful_slices, strict=True):
        drawn = [loop for loop in loops if round(scan.grid.to_index(loop[0])[2]) == plane]
        edges = np.concatenate(
            [np.zeros((0, 2, 3)), *(np.stack([loop, np.roll(loop, 1, 0)], 1) for loop in drawn)]
        )
        outline = LineCollection(list(scan.grid.to_index(edges)[..., :2]), cmap="plasma", linewidths=2.5)
        outline.set(array=expected_error_mm(doubts, edges.mean(1)), clim=(0, max(doubts[:, 3].max(), 1)))
        axes.imshow(scan.array[plane], cmap="gray", vmin=-300, vmax=500)
        axes.add_collection(outline)
        _frame(axes, scan.grid, index.min(0) - room, index.max(0) + room)
        axes.set_title(f"Slice {plane}, z = {scan.grid.to_lps([*index.mean(0), plane])[2]:.1f} mm")
    figure.colorbar(outline, ax=panels, label="Expected error, mm", shrink=0.7)
    figure.savefig(path, dpi=100)


def _frame(axes: Axes, grid: Grid, low: Array, high: Array) -> None:
    """Show a part of a slice as radiologists do, whichever way the patient lay, and name its sides."""
    (across, down), ends = grid.affine[:2, :2].T, np.c_[low, high]
    towards = ["RL", "AP"] if abs(across[0]) > abs(across[1]) else ["AP", "RL"]
    ends = [
        pair if axis[np.abs(axis).argmax()] > 0 else pair[::-1]
        for pair, axis in zip(ends, (across, down), strict=True)
    ]
    axes.set(xlim=tuple(ends[0]), ylim=tuple(ends[1][::-1]), xticks=[], yticks=[])
    axes.set_aspect(grid.spacing_mm[1] / grid.spacing_mm[0])
    for letter, place in zip(
        "".join(towards), ((0.03, 0.5), (0.97, 0.5), (0.5, 0.96), (0.5, 0.04)), strict=True
    ):
        axes.text(*place, letter, color="yellow", ha="center", va="center", transform=axes.transAxes)

"""The whole matrix, by name."""

from dataclasses import replace

from tests.matrix import bucketed_cells, fixed_cells

_ALL = [
    *(replace(cell, ci=True) for module in (fixed_cells, bucketed_cells) for cell in module.IN_CI),
    *fixed_cells.OTHERS,
    *bucketed_cells.OTHERS,
]
CELLS = {cell.name: cell for cell in _ALL}
assert len(CELLS) == len(_ALL), "two cells have one name"

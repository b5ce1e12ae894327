"""The lookup of a table that is stored a row at a time."""

import numpy as np
import pytest

from corewise._kernels.formats import BF16, INT6, MXFP8, PANEL, lossless_format
from corewise._kernels.lookup import embed_rows
from corewise._models.convert.packing import pack_matrix
from corewise._models.convert.row_tables import as_records
from corewise._models.graph import PackedStack
from corewise._models.graph.ops import LinearWeights
from corewise._models.graph.ops.row_table import RowTable
from corewise._models.graph.views import Weight
from corewise._runtime.team import Team
from corewise._runtime.topology import detect_topology
from support.gguf_files import random_quantized
from support.kernels import counted, launch, runnable

ROWS, WIDTH, IDS, COLUMNS = 64, 768, [63, 0, 17, 17], range(300, 555)
TABLE = RowTable((LinearWeights(Weight("table", (ROWS, WIDTH))),))


def looked_up(team, guarded, format, rows):
    channels = guarded.zeros(WIDTH) if format.is_rotated else None
    arrays = guarded.allocate(format.layout(ROWS // PANEL, WIDTH))
    pack_matrix(PackedStack((TABLE,), format, arrays, channels, None, None), rows, None, None, team)
    records, out = as_records(arrays, TABLE.record(format))[IDS], guarded.zeros((len(IDS), len(COLUMNS)))
    fields = {name: records[name] for name in arrays}
    launch(
        team,
        embed_rows,
        out,
        fields,
        counted(len(IDS)),
        channels,
        format=format,
        width=WIDTH,
        columns=COLUMNS,
    )
    return out


@pytest.fixture(scope="module")
def one_team():
    with Team(runnable("generic"), detect_topology(), threads=1) as started:
        yield started


def test_columns_that_cut_through_rotated_blocks(team, guarded):
    table = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
    assert abs(looked_up(team, guarded, INT6, table) - table[IDS][:, COLUMNS]).max() < 0.15


@pytest.mark.parametrize("format", [BF16, MXFP8], ids=str)
def test_floats_that_a_format_holds_exactly(one_team, guarded, format):
    table = np.random.default_rng(1).integers(-7, 8, (ROWS, WIDTH)).astype(np.float32)
    assert np.array_equal(looked_up(one_team, guarded, format, table), table[IDS][:, COLUMNS])


@pytest.mark.parametrize("kind", ["Q6_K", "IQ4_NL", "IQ3_S"])
def test_a_ggufs_values_are_kept(one_team, guarded, kind):
    table = random_quantized(kind, (ROWS, WIDTH), np.random.default_rng(2))
    out = looked_up(one_team, guarded, lossless_format(table.scheme), table)
    assert np.array_equal(out, table.astype(np.float32)[IDS][:, COLUMNS])

"""The kernels of gated residual streams, against their ops' references."""

import numpy as np
import pytest

from corewise._models.graph import NumpyReference, ops
from corewise._models.graph.ops.streams import AddToStreams, GateBySimilarity, MixStreams
from corewise._models.graph.views import Weight
from support.kernels import counted, launch

TOKENS = 5


@pytest.mark.parametrize(("streams", "width"), [(3, 37), (2, 7)])
def test_each_kernel_matches_numpy(team, guarded, streams, width):
    random, wide = np.random.default_rng(0), streams * width
    shapes = {"a": (TOKENS, wide), "b": (TOKENS, wide), "narrow": (TOKENS, width), "gates": (streams, wide)}
    arrays = {name: guarded.copy(random.standard_normal(shape, "f4")) for name, shape in shapes.items()}
    arrays["a"][0], arrays["a"][1] = 0, 1e-9  # similarities of zero, and below the least
    a, b, narrow, gates = (Weight(*each) for each in shapes.items())
    a, b, narrow = map(ops.Embed, (a, b, narrow))
    for node in MixStreams(a, b, streams), AddToStreams(a, narrow, b, gates), GateBySimilarity(a, b, narrow):
        (fused,), out = node.lower(), guarded.zeros((TOKENS, node.width))
        inputs = [arrays[each.name] for each in (*(source.table for source in node.inputs), *node.weights)]
        launch(team, fused.kernel, out, *inputs, counted(TOKENS), streams=streams, width=width)
        assert abs(out - NumpyReference(arrays.get, [range(TOKENS)]).run(node)).max() < 1e-5

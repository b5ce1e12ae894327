"""Matches the tensors that a model asks for with those that its checkpoint has."""

import numpy as np

from corewise._checkpoints import Checkpoint, Tensors
from corewise._errors import CorewiseError
from corewise._graph import Graph


def checked_tensors(checkpoint: Checkpoint, graph: Graph) -> Tensors:
    tensors = checkpoint.tensors()
    copies = {copy: weight.name for weight in graph.weights for copy in weight.copies if copy in tensors}
    tensors.check(
        {weight.name: weight.stored_shape for weight in graph.weights},
        ignorable=lambda name: (
            name in copies or name.endswith("rotary_emb.inv_freq")
        ),  # that follows from the config
    )
    for copy, original in copies.items():
        if not np.array_equal(tensors.read(copy), tensors.read(original)):
            raise CorewiseError(
                f"{checkpoint.name} is inconsistent: its config ties {copy} to {original}, but they differ. "
                "Set tie_word_embeddings to false in its config.json."
            )
    return tensors

"""Merges a LoRA adapter into a model as its tensors are read, so that it costs nothing at run time.

The sum is taken in floats and rounded only afterwards. An update is often smaller than a step of the format,
so it would vanish if it were rounded onto the grid that a quantized base already lies on. The matrices that
it changes in such a base are therefore quantized afresh, to a finer grid.
"""

import copy
import hashlib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints import (
    Checkpoint,
    QuantizedTensor,
    QuantScheme,
    SavedCheckpoint,
    StoredFormat,
    Tensors,
    TransformersCheckpoint,
)
from corewise._checkpoints.adapter import Adapter, LazyTensor, as_floats
from corewise._checkpoints.config import MAX_VOCAB_SIZE
from corewise._checkpoints.lora import open_adapter
from corewise._checks import integer, quote
from corewise._errors import CorewiseError
from corewise._kernels.formats import INT6, INT8
from corewise._models.convert.placed_tensors import find_elsewhere
from corewise._models.families import FAMILIES, record
from corewise._models.families.family import Family
from corewise._models.graph import Graph, QuantSpec, QuantSpecs
from corewise._models.graph.views import Weight

_WRAPPERS = re.compile(r"^((model|language_model|transformer)\.)+")
"""Whether a name has these depends on the class that was trained, and on the version of transformers."""
_TIE = "tie_word_embeddings"
_MAX_BITS_FOR_INT6 = 4
"""`int6` adds under a tenth to the squared error of a base with at most so many bits. Others get `int8`."""


class Change(NamedTuple):
    """What an adapter does to one tensor. Both of the first two are in the tensor's stored shape."""

    replacement: LazyTensor | None
    delta: LazyTensor | None
    magnitude: LazyTensor | None
    input_axis: int


def with_adapter(base: Checkpoint, lora: str | os.PathLike[str]) -> Checkpoint:
    """The model that the adapter `lora` makes of `base`. It is checked against it, and no weight is read."""
    if isinstance(base, SavedCheckpoint):
        raise CorewiseError(
            f"{base.name} holds only converted weights, which take no adapter. Name the model that it was "
            "made from, or merge the two with `corewise quantize MODEL --lora ADAPTER`."
        )
    adapter, model = open_adapter(lora, base), copy.copy(base)
    model.base, model.adapter, model.text = base, adapter, adapter.text or base.text
    model.tensors = base.tensors  # type: ignore[method-assign]  # which checks the base's own fingerprint
    model.fingerprint = hashlib.sha256(f"{base.fingerprint} {adapter.fingerprint}".encode()).hexdigest()
    _configure(model, _config_changes(adapter, record(base.config), FAMILIES[base.config.family]))
    changes_of(model, record(model.config, base))
    return model


def _config_changes(adapter: Adapter, graph: Graph, family: Family) -> dict[str, Any]:
    """PEFT adapts an embedding and a head separately even if they are tied, and may add tokens to both."""
    head, changes = graph.head.matrix.parts[0].weight, dict[str, Any]()
    for name in (head.name, *head.copies):
        replacement = _find(name, adapter.replacements, family)
        if head.copies and (replacement or _find(name, adapter.deltas, family)):
            changes[_TIE] = False
        if replacement and (shape := adapter.replacements[replacement].shape)[1:] == head.stored_shape[1:]:
            changes["vocab_size"] = integer(f"The rows of {quote(replacement)}", shape[0], 1, MAX_VOCAB_SIZE)
    return changes


def _configure(model: Checkpoint, changes: Mapping[str, Any]) -> None:
    config, generation = model.config, model.generation
    size = changes.get("vocab_size", config.vocab_size)
    model.config = replace(config, members={**config.members, **changes}, vocab_size=size)
    model.generation = replace(
        generation,
        eos_token_ids=frozenset(token for token in generation.eos_token_ids if token < size),
        suppress_tokens=frozenset(token for token in generation.suppress_tokens if token < size),
    )
    if isinstance(model, TransformersCheckpoint):  # which `quantize` saves
        spelled = {**changes, **{config.spellings.get(key, key): value for key, value in changes.items()}}
        text = model.config_json.get("text_config")
        nested = {"text_config": {**text, **spelled}} if isinstance(text, dict) else {}
        model.config_json = {**model.config_json, **spelled, **nested}


def changes_of(model: Checkpoint, graph: Graph) -> dict[str, Change]:
    """By the graph's names. Each of the adapter's tensors is used, and has the shape that its place needs."""
    assert model.base
    assert model.adapter
    adapter, family, changes = model.adapter, FAMILIES[model.config.family], {}
    deltas, replacements = _by_key(adapter, adapter.deltas), _by_key(adapter, adapter.replacements)
    unused, tied = {*deltas.values(), *replacements.values()}, _tied_names(record(model.base.config))
    tables = {table.parts[0].weight.name for table in graph.tables}
    for name, weight in {weight.name: weight for weight in graph.weights}.items():
        delta, replacement = (_place(weight, keys, family) for keys in (deltas, replacements))
        if name in tied and not replacement:
            others = (_find(other, adapter.shared, family) for other in tied)
            replacement = next(filter(None, others), None)
        if not (delta or replacement):
            continue
        unused -= {delta, replacement}
        is_conv1d = weight.is_transposed and weight.span is None and weight.index is None
        product = adapter.deltas.get(delta or "")
        change = Change(
            adapter.replacements.get(replacement or ""),
            product.transposed() if product and is_conv1d else product,
            adapter.magnitudes.get(delta or ""),
            input_axis=0 if is_conv1d or name in tables else 1,
        )
        changes[name] = _checked(change, weight, model)
    for name in sorted(unused):
        # Training on text alone leaves B at zero in a vision tower whose modules happen to match.
        if name in adapter.replacements or not _is_zero(adapter.deltas[name]):
            raise _mismatch(model, f"it changes {quote(name)}, which is no weight of the text model")
    if not changes:
        raise _mismatch(model, "it changes none of the text model's weights")
    return changes


def _tied_names(graph: Graph) -> tuple[str, ...]:
    """The embedding's name and the head's, if they are one tensor."""
    head = graph.head.matrix.parts[0].weight
    return (head.name, *head.copies) if head.copies else ()


def _by_key(adapter: Adapter, names: Collection[str]) -> dict[str, str]:
    keys = {_WRAPPERS.sub("", name): name for name in names}
    if len(keys) < len(names):
        raise CorewiseError(f"{adapter.name} has one tensor under two names. Save it again.")
    return keys


def _place(weight: Weight, keys: Mapping[str, str], family: Family) -> str | None:
    """The adapter's name for a weight."""

    def find(name: str) -> str | None:
        others = (other + name.removeprefix(own) for own, other in family.prefixes if name.startswith(own))
        return next(filter(None, (keys.get(_WRAPPERS.sub("", each)) for each in (name, *others))), None)

    if found := next(filter(None, map(find, (weight.name, *weight.copies))), None):
        return found
    elsewhere = find_elsewhere(weight.name, find)
    return find(elsewhere.name) if elsewhere.expert is None else None


def _find(name: str, names: Collection[str], family: Family) -> str | None:
    return _place(Weight(name, ()), {_WRAPPERS.sub("", each): each for each in names}, family)


def _checked(change: Change, weight: Weight, model: Checkpoint) -> Change:
    shape = weight.stored_shape
    outputs = tuple(length for axis, length in enumerate(shape) if axis != change.input_axis)
    for tensor, wanted in zip(change[:3], (shape, shape, outputs), strict=True):
        if tensor and tensor.shape != wanted:
            found = f"{list(tensor.shape)} for {quote(weight.name)}"
            raise _mismatch(model, f"it has the shape {found}, where the model has {list(wanted)}")
    return change


def _is_zero(delta: LazyTensor) -> bool:
    return not any(delta.read(slice(row, row + 512)).any() for row in range(0, delta.shape[0], 512))


def _mismatch(model: Checkpoint, reason: str) -> CorewiseError:
    assert model.adapter
    return CorewiseError(
        f"{model.adapter.name} does not fit {model.name}: {reason}. Name the model that it was trained on."
    )


class MergedTensors(Tensors):
    """An adapted model's tensors, under its graph's names. Those that changed are read as float32."""

    def __init__(self, model: Checkpoint, graph: Graph, base: Tensors, base_graph: Graph) -> None:
        """`base` are the checked tensors of `base_graph`."""
        assert model.adapter
        self._base, self._adapter, self.changes = base, model.adapter.name, changes_of(model, graph)
        tied = _tied_names(base_graph)
        self._sources = {each.name: tied[0] if each.name in tied else each.name for each in graph.weights}
        shapes = {weight.name: weight.stored_shape for weight in graph.weights}
        for name, shape in shapes.items():
            is_replaced = name in self.changes and self.changes[name].replacement
            if not is_replaced and base[self._sources[name]].shape != shape:
                raise _mismatch(model, f"it resizes the vocabulary, but has no {quote(name)}")
        super().__init__(model.name, {name: Weight(name, shape) for name, shape in shapes.items()})

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any] | QuantizedTensor:
        if (change := self.changes.get(name)) is None:
            return self._base.read(self._sources[name], rows)
        read = slice(None) if change.magnitude and change.input_axis == 0 else rows
        with np.errstate(all="ignore"):
            if change.replacement:
                values = self._finite(change.replacement.read(read), name)
            else:
                values = as_floats(self._base.read(self._sources[name], read))
            if change.delta:
                values += self._finite(change.delta.read(read), name)
            if change.magnitude:
                norms = np.sqrt(np.square(values).sum(change.input_axis, np.float64)).clip(1e-30)
                gains = self._finite(change.magnitude.read(read), name) / norms
                values *= np.expand_dims(gains.astype(np.float32), change.input_axis)
        return values if read is rows else values[rows]

    def storage(self, name: str) -> StoredFormat:
        """BF16 has too few bits for a small update. A quantized tensor is left to `with_finer_grids`."""
        stored = self._base.storage(self._sources[name])
        return StoredFormat("F16") if name in self.changes and stored.scheme == "BF16" else stored

    def _finite(self, values: NDArray[np.float32], name: str) -> NDArray[np.float32]:
        if not np.isfinite(values).all():
            raise CorewiseError(
                f"{self._adapter} holds NaN or infinite values for {quote(name)}. Use an earlier checkpoint "
                "of its training, or fetch it again."
            )
        return values


def with_finer_grids(native: QuantSpecs, graph: Graph, tensors: MergedTensors) -> QuantSpecs:
    """The checkpoint's own formats, except in the quantized stacks that the adapter changes."""
    finer: dict[Weight, QuantSpec] = {}
    for stack in graph.stacks:
        parts = [(matrix, part.weight) for matrix in stack for part in matrix.parts]
        if any(weight.name in tensors.changes for _, weight in parts):
            coded = [weight for matrix, weight in parts if native(matrix, weight).format.packs_codes]
            schemes = (tensors.storage(weight.name).scheme for weight in coded)
            bits = min((each.bits for each in schemes if isinstance(each, QuantScheme)), default=0)
            finer |= dict.fromkeys(coded, QuantSpec(INT6 if bits <= _MAX_BITS_FOR_INT6 else INT8))
    return lambda matrix, weight: finer.get(weight) or native(matrix, weight)

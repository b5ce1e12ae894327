"""A projector's GGUF (`mmproj`), shown as the vision tower that llama.cpp's converter read."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corewise._checkpoints.gguf.header import GgufHeader, GgufTensorInfo, read_header
from corewise._checkpoints.gguf.hparams import plain
from corewise._checkpoints.gguf.views import GgufTensorView, StoredRows
from corewise._checkpoints.remote import RemoteFile
from corewise._checkpoints.source import Download, Source
from corewise._checkpoints.towers import FloatTensor, TowerFiles, TowerTensors
from corewise._checks import ConfigReader, quote
from corewise._errors import CorewiseError

_AUDIO = ("a.", "mm.a.")
_NAME = re.compile(r"(?P<stem>.+?)(?P<suffix>\.(weight|bias|(in|out)put_(min|max)))?")
_NUMBERED = re.compile(r"(v\.(?:blk|deepstack))\.(\d{1,9})\.(.+)", re.ASCII)
_MAX_SIZE = 2**20

Stored = dict[str, FloatTensor]


class _Conversion(NamedTuple):
    """What the converter was given. `names` are by stem, with `{}` for a number, or by whole name."""

    config: dict[str, Any]
    preprocessor: dict[str, Any]
    names: Mapping[str, str]


def open_projector(source: Source, file: str) -> TowerFiles:
    """One on the hub is downloaded when its tensors are first asked for."""
    name = f"{getattr(source, 'repo_id', source.folder)}/{file}"
    download = Download(source, [file], partial(_Projector, name))
    header = _Projector(name, download.peek()) if download.is_pending else download()
    fingerprint = f"{file} {source.identify([file])}"
    return TowerFiles(header.config, header.preprocessor, fingerprint, lambda: download().tensors, download)


class _Projector:
    def __init__(self, name: str, files: Sequence[Path | RemoteFile]) -> None:
        header = read_header(files)
        hparams = _hparams(header, name)
        if (kind := hparams.text("projector_type", "")) not in _KINDS:
            found = f"a projector of the type {quote(kind)}" if kind else "no projector for images"
            raise CorewiseError(f"{name} is {found}. The supported types are {', '.join(_KINDS)}.")
        stored = {key: _floats(info) for key, info in header.tensors.items() if not key.startswith(_AUDIO)}
        config, preprocessor, names = _KINDS[kind](hparams, stored)
        self.config, self.preprocessor = ConfigReader(config, name), ConfigReader(preprocessor, name)
        self.tensors = TowerTensors(name, {_renamed(key, names): each for key, each in stored.items()})


def _hparams(header: GgufHeader, name: str) -> ConfigReader:
    """A file that also has an audio tower states the vision tower's type among that one's own keys."""
    members = {"projector_type": header.metadata.get("clip.projector_type")}
    for key, value in header.metadata.items():
        if key.startswith("clip.vision."):
            members[key.removeprefix("clip.vision.")] = value
    return ConfigReader({key: plain(value) for key, value in members.items()}, name)


def _floats(info: GgufTensorInfo) -> FloatTensor:
    view = GgufTensorView((StoredRows(info),), False, None, False, None)
    return FloatTensor(info.shape, lambda: view.read(range(info.shape[0])))


def _renamed(name: str, names: Mapping[str, str]) -> str:
    """A name that is not listed stays, and is refused when the tensors are checked."""
    numbered = _NUMBERED.fullmatch(name)
    general = f"{numbered[1]}.{{}}.{numbered[3]}" if numbered else name
    parts = _NAME.fullmatch(general)
    assert parts
    for key, suffix in ((name, ""), (general, ""), (parts["stem"], parts["suffix"] or "")):
        if key in names:
            return names[key].format(numbered and numbered[2]) + suffix
    return name


def _change(stored: Stored, name: str, change: Callable[[NDArray[Any]], NDArray[Any]], *shape: int) -> None:
    """Undoes what the converter did to a tensor's values, which then have `shape`, if one is given."""
    if tensor := stored.get(name):
        stored[name] = FloatTensor(shape or tensor.shape, lambda: change(tensor.read().astype(np.float32)))


def _blocks(prefix: str, **names: str) -> dict[str, str]:
    return {f"v.blk.{{}}.{stem}": f"{prefix}.{{}}.{name}" for stem, name in names.items()}


def _vision_config(hparams: ConfigReader, **more: Any) -> dict[str, Any]:
    keys = {
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_hidden_layers": "block_count",
        "num_attention_heads": "attention.head_count",
        "layer_norm_eps": "attention.layer_norm_epsilon",
        "image_size": "image_size",
        "patch_size": "patch_size",
    }
    return {theirs: hparams.get(ours) for theirs, ours in keys.items()} | more


def _colours(hparams: ConfigReader) -> dict[str, Any]:
    return {key: hparams.get(key) for key in ("image_mean", "image_std")}


def _siglip_names(hparams: ConfigReader, stored: Stored) -> dict[str, str]:
    """Older converters swapped the names of an MLP's two matrices, and only their shapes tell."""
    up, down = "ffn_up", "ffn_down"
    if (bias := stored.get("v.blk.0.ffn_down.bias")) and bias.shape != (hparams.get("embedding_length"),):
        up, down = down, up
    return {
        "v.patch_embd": "embeddings.patch_embedding",
        "v.position_embd": "embeddings.position_embedding",
        "v.post_ln": "post_layernorm",
        **_blocks("encoder.layers", ln1="layer_norm1", ln2="layer_norm2", **{up: "mlp.fc1", down: "mlp.fc2"}),
        **_blocks(
            "encoder.layers", **{f"attn_{of}": f"self_attn.{of}_proj" for of in ("q", "k", "v", "out")}
        ),
    }


def _idefics3(hparams: ConfigReader, stored: Stored) -> _Conversion:
    """Early files do not say how far a picture is scaled, and as in llama.cpp it is then one tile."""
    config = {"model_type": "idefics3", "scale_factor": hparams.get("projector.scale_factor")}
    size = {"longest_edge": hparams.get("preproc_image_size", hparams.get("image_size"))}
    return _Conversion(
        config | {"vision_config": _vision_config(hparams)},
        _colours(hparams) | {"size": size},
        _siglip_names(hparams, stored) | {"mm.model.fc": "modality_projection.proj"},
    )


def _gemma3(hparams: ConfigReader, stored: Stored) -> _Conversion:
    pixels, patch = (hparams.integer(key, high=_MAX_SIZE) for key in ("image_size", "patch_size"))
    side = pixels // patch // hparams.integer("projector.scale_factor", 4, high=_MAX_SIZE)
    _change(stored, "mm.soft_emb_norm.weight", lambda weight: weight - 1)
    names = {
        "mm.soft_emb_norm": "mm_soft_emb_norm",
        "mm.input_projection.weight": "mm_input_projection_weight",
    }
    config = {
        "model_type": "gemma3",
        "mm_tokens_per_image": side**2,
        "vision_config": _vision_config(hparams),
    }
    return _Conversion(config, _colours(hparams), _siglip_names(hparams, stored) | names)


def _qwen3vl(hparams: ConfigReader, stored: Stored) -> _Conversion:
    first, second = stored.get("v.patch_embd.weight"), stored.get("v.patch_embd.weight.1")
    if first and second and first.shape == second.shape:  # one for each of two frames
        del stored["v.patch_embd.weight.1"]
        _change(stored, "v.patch_embd.weight", lambda values: values + second.read().astype(np.float32))
    flags = hparams.get("is_deepstack_layers")
    taps = [layer for layer, flag in enumerate(flags) if flag] if isinstance(flags, list) else []
    names = {"v.patch_embd": "patch_embed.proj", "v.position_embd": "pos_embed", "v.post_ln": "merger.norm"}
    names |= {"mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"}
    names |= _blocks("blocks", ln1="norm1", ln2="norm2", attn_qkv="attn.qkv", attn_out="attn.proj")
    names |= _blocks("blocks", ffn_up="mlp.linear_fc1", ffn_down="mlp.linear_fc2")
    names |= {
        f"v.deepstack.{layer}.{ours}.{part}": f"deepstack_merger_list.{index}.{theirs}.{part}"
        for index, layer in enumerate(taps)
        for ours, theirs in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2"))
        for part in ("weight", "bias")
    }
    vision = _vision_config(
        hparams,
        spatial_merge_size=hparams.get("spatial_merge_size"),
        deepstack_visual_indexes=taps,
        num_position_embeddings=_length(stored, "v.position_embd.weight", 0),
    )
    pixels = {f"{end}_pixels": hparams.get(f"image_{end}_pixels") for end in ("min", "max")}
    return _Conversion({"model_type": "qwen3_vl", "vision_config": vision}, _colours(hparams) | pixels, names)


def _gemma4(hparams: ConfigReader, stored: Stored) -> _Conversion:
    layers = "encoder.layers"
    linears = {f"attn_{of}": f"self_attn.{of[0]}_proj" for of in ("q", "k", "v", "out")}
    linears |= {f"ffn_{of}": f"mlp.{of}_proj" for of in ("gate", "up", "down")}
    names = {
        "v.patch_embd": "patch_embedder.input_proj",
        "v.position_embd.weight": "patch_embedder.position_embedding_table",
        "v.std_bias": "std_bias",
        "v.std_scale": "std_scale",
        "mm.input_projection": "embedding_projection",
        **_blocks(layers, **linears),
        **_blocks(layers, **{f"{stem}.weight": f"{name}.linear.weight" for stem, name in linears.items()}),
        **_blocks(layers, attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm"),
        **_blocks(layers, ln1="input_layernorm", attn_post_norm="post_attention_layernorm"),
        **_blocks(layers, ln2="pre_feedforward_layernorm", ffn_post_norm="post_feedforward_layernorm"),
    }
    vision = _vision_config(
        hparams,
        rms_norm_eps=hparams.get("attention.layer_norm_epsilon"),
        pooling_kernel_size=hparams.get("projector.scale_factor"),
        position_embedding_size=_length(stored, "v.position_embd.weight", 1),
        use_clipped_linears="v.blk.0.attn_q.input_min" in stored,
        standardize="v.std_bias" in stored,
    )
    return _Conversion({"model_type": "gemma4", "vision_config": vision}, {}, names)


def _gemma4_unified(hparams: ConfigReader, stored: Stored) -> _Conversion:
    """The converter orders a patch's inputs by channel first, and puts the table's axes first."""
    for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        if name in stored and stored[name].shape[-1] % 3 == 0:
            _change(stored, name, lambda values: values.reshape(*values.shape[:-1], 3, -1).swapaxes(-1, -2))
    rows = _length(stored, name := "v.position_embd.weight", 1)
    if rows:
        axes, _, *rest = stored[name].shape
        _change(stored, name, lambda table: table.swapaxes(0, 1), rows, axes, *rest)
    names = {"v.patch_embd": "patch_dense", name: "pos_embedding", "v.patch_norm.3": "pos_norm"}
    names |= {f"v.patch_norm.{index}": f"patch_ln{index}" for index in (1, 2)}
    vision = {
        "mm_embed_dim": hparams.get("embedding_length"),
        "mm_posemb_size": rows,
        "patch_size": hparams.get("patch_size"),
        "pooling_kernel_size": hparams.get("projector.scale_factor"),
        "rms_norm_eps": hparams.get("attention.layer_norm_epsilon"),
    }
    config = {"model_type": "gemma4_unified", "vision_config": vision}
    return _Conversion(config, {}, names | {"mm.input_projection": "embedding_projection"})


def _length(stored: Stored, name: str, axis: int) -> int | None:
    return next(iter(stored[name].shape[axis:]), None) if name in stored else None


_KINDS: dict[str, Callable[[ConfigReader, Stored], _Conversion]] = {
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "gemma4v": _gemma4,
    "gemma4uv": _gemma4_unified,
    "qwen3vl_merger": _qwen3vl,
}
"""By `clip.projector_type`."""

"""transformers' token ids and logits for `vision.CHAT`. Run this module, with torch, to store them all.

Its image processors are those on Pillow. The processors around them need torchvision, for video, so only
their expansion of a marker is called.
"""

import io
import tempfile
from types import SimpleNamespace

import numpy as np
from PIL import Image

from support.vision import CHAT, MODELS, PATCH, STORED, sample, write_vision_model


def oracle(name):
    import torch
    from transformers import AutoModelForImageTextToText, AutoTokenizer

    parts = (part for message in CHAT if message["role"] == "user" for part in message["content"])
    images = [Image.open(io.BytesIO(part["image"])) for part in parts if "image" in part]
    process = next(function for prefix, function in _PROCESSORS.items() if name.startswith(prefix))
    marker, expansions, inputs, types_key = process(images, MODELS[name][3])
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        write_vision_model(folder, name)
        model, report = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"]
        tokenizer = AutoTokenizer.from_pretrained(folder)
        text = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
        pieces = zip(text.split(marker), [*expansions, ""], strict=True)
        ids = torch.tensor([tokenizer.encode("".join(map("".join, pieces)), add_special_tokens=False)])
        types = {types_key: (ids == model.config.image_token_id).long()} if types_key else {}
        if name == "gemma4_unified":  # without `generate`'s masks, its full layers would also look ahead
            rows, positions = model.get_input_embeddings()(ids), torch.arange(ids.shape[1])[None]
            masks = model.create_masks_for_generate(model.config, rows, None, None, positions, **types)
            inputs["attention_mask"] = masks
        return ids[0].numpy(), model(input_ids=ids, **inputs, **types).logits[0].numpy()


def _expansions(processor, images, inputs, **attributes):
    own = SimpleNamespace(**attributes)
    return [processor.replace_image_token(own, inputs, index) for index in range(len(images))]


def _smolvlm(images, settings):
    from transformers.models.idefics3 import Idefics3ImageProcessorPil, Idefics3Processor

    inputs = Idefics3ImageProcessorPil(**settings)([images], return_tensors="pt", return_row_col_info=True)
    tokens = {"fake_image_token": "<fake_token_around_image>", "global_image_tag": "<global-img>"}
    texts = _expansions(Idefics3Processor, images, inputs, image_token="<image>", image_seq_len=16, **tokens)
    return "<image>", texts, {"pixel_values": inputs["pixel_values"]}, None


def _qwen(images, settings):
    from transformers.models.qwen2_vl import Qwen2VLImageProcessorPil
    from transformers.models.qwen3_vl import Qwen3VLProcessor

    inputs = (processor := Qwen2VLImageProcessorPil(**settings))(images, return_tensors="pt")
    texts = _expansions(
        Qwen3VLProcessor, images, inputs, image_token="<|image_pad|>", image_processor=processor
    )
    return "<|image_pad|>", texts, inputs, "mm_token_type_ids"


def _gemma3(images, settings):
    from transformers.models.gemma3 import Gemma3ImageProcessorPil

    pixels = Gemma3ImageProcessorPil(**settings)(images, return_tensors="pt")["pixel_values"]
    text = f"\n\n<start_of_image>{'<image_soft_token>' * settings['image_seq_length']}<end_of_image>\n\n"
    return "<start_of_image>", [text] * len(images), {"pixel_values": pixels}, "token_type_ids"


def _gemma4(images, settings):
    from transformers.models.gemma4 import Gemma4ImageProcessorPil, Gemma4Processor

    inputs = dict(Gemma4ImageProcessorPil(**settings)(images, return_tensors="pt"))
    tokens = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
    texts = _expansions(Gemma4Processor, images, inputs, **tokens)
    del inputs["num_soft_tokens_per_image"]
    return "<|image|>", texts, inputs, "mm_token_type_ids"


def _unified(images, settings):
    """Its own image processor needs torchvision. It merges Gemma 4's patches into larger ones."""
    return _gemma4(images, settings | {"patch_size": 3 * PATCH, "pooling_kernel_size": 1})


_PROCESSORS = {"smol": _smolvlm, "qwen": _qwen, "gemma3": _gemma3, "gemma4-": _gemma4, "gemma4_": _unified}

if __name__ == "__main__":
    arrays = {}
    for name in MODELS:
        ids, logits = oracle(name)
        arrays |= {f"{name} ids": ids.astype(np.int16), f"{name} logits": sample(logits)}
    np.savez_compressed(STORED, **arrays)

"""Runs llama.cpp's own converter on tiny models, in a process of its own, since it brings its own `gguf`.

Only the vocabulary is written by us: the converter knows a tokenizer by a hash, and so refuses a tiny one.
"""

import json
import subprocess
import sys
import traceback
from pathlib import Path

from support.tokenizer import as_gguf_metadata

RAW_CONFIG = "--raw-config"
"""A flag of ours: the converter reads config.json as written, as before transformers had the family."""


def convert(jobs):
    """Each job is a checkpoint's folder, a GGUF to write, and flags. A failure leaves a `.log` instead."""
    from benchmarks.baseline import SOURCE, download_source

    download_source()
    arguments = json.dumps([list(map(str, job)) for job in jobs])
    command = [sys.executable, "-m", __name__, str(SOURCE), arguments]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)


def _write_vocabulary(model):
    import gguf

    for key, value in as_gguf_metadata(model.dir_model).items():
        if isinstance(value, int):
            model.gguf_writer.add_uint32(key, value)
        else:
            value = value.tolist() if hasattr(value, "tolist") else value
            model.gguf_writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _name_the_class(folder, is_raw):
    """The converter goes by `architectures`, which transformers adds when it saves a model."""
    from transformers.models.auto import modeling_auto as auto

    config = json.loads((folder / "config.json").read_text())
    classes = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    config.setdefault("architectures", [classes.get(config["model_type"])])
    if config["model_type"] == "idefics3":  # whose text model the converter knows only by its own class
        config["text_config"]["architectures"] = ["LlamaForCausalLM"]
    (folder / "config.json").write_text(json.dumps(config | ({"model_type": "unknown"} if is_raw else {})))


def _main(source, jobs):
    sys.path.insert(0, source)
    import convert_hf_to_gguf as converter
    from conversion.base import TextModel

    find, prepare = converter.get_model_class, TextModel.prepare_metadata

    def fresh_class(*arguments, **options):
        """Some classes keep a model's sizes in class attributes, which the next job must not see."""
        found = find(*arguments, **options)
        own = {"model_arch": found.model_arch, "_is_tokenizer_xlmroberta": lambda _: False}  # Nomic's probe
        return type(found.__name__, (found,), own)

    def with_our_vocabulary(model, vocab_only):
        model.set_vocab = lambda: _write_vocabulary(model)
        prepare(model, vocab_only)

    converter.get_model_class, TextModel.prepare_metadata = fresh_class, with_our_vocabulary
    for folder, out, *flags in json.loads(jobs):
        _name_the_class(Path(folder), RAW_CONFIG in flags)
        flags = [flag for flag in flags if flag != RAW_CONFIG]
        sys.argv[1:] = [folder, "--outfile", out, "--outtype", "f32", "--no-lazy", *flags]
        try:
            converter.main()
        except (Exception, SystemExit):
            Path(out).with_suffix(".log").write_text(traceback.format_exc())
            Path(out).unlink(missing_ok=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])

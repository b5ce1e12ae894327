"""Runs llama.cpp's converter on a model from `random_model`: `python random_gguf.py SOURCE ARGUMENTS...`.

Such a model has SmolLM2's tokenizer whatever its family. And projections that share an input stay apart,
as they do in most published files, since ik_llama.cpp cannot read them merged.
"""

import sys


def main() -> None:
    sys.path.insert(0, sys.argv.pop(1))
    import convert_hf_to_gguf as converter

    find = converter.get_model_class

    def adapted(*arguments: object, **options: object) -> type:
        found = find(*arguments, **options)
        changes = {"set_vocab": found._set_vocab_gpt2, "_SHARED_INPUT_MERGES": (), "no_mtp": True}
        changes["get_vocab_base_pre"] = lambda *_: "smollm"
        return type(found.__name__, (found,), {"model_arch": found.model_arch, **changes})

    converter.get_model_class = adapted
    converter.main()


if __name__ == "__main__":
    main()

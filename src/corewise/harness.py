"""corewise in lm-evaluation-harness, as the model `corewise`.

lm-eval loads no plug-ins. Import this module before calling it, or run its command line through this one:

    python -m corewise.harness run --model corewise --model_args pretrained=MODEL --tasks piqa
"""

from corewise._measure.evaluate import needing_lm_eval

with needing_lm_eval():
    from corewise._measure.evaluate.harness import CorewiseLM

__all__ = ["CorewiseLM"]

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()

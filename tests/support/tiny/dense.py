from support import layouts
from support.layouts import LLAMA, WINDOW

_SMOLLM3 = LLAMA | {"model_type": "smollm3", "tie_word_embeddings": True}

VARIANTS = {
    "smollm3": _SMOLLM3 | {"no_rope_layers": [0, 1]},
    "smollm3-sliding": _SMOLLM3
    | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
}
LAYOUTS = {"smollm3": layouts.llama}
MISTAKES = [
    ("smollm3", {"no_rope_layers": [1, 1]}),
    ("smollm3-sliding", {"sliding_window": WINDOW + 1}),
]
CONVERTED = [("smollm3", "smollm3"), ("smollm3", "smollm3", "--fuse-qkv")]
ONE_RANK = []

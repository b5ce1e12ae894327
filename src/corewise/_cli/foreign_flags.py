"""What to tell someone who gives a flag of llama.cpp, Ollama or vLLM, which resembles none of ours."""

from collections.abc import Collection, Sequence
from itertools import takewhile

_OURS = {
    "--max-context": "-c --ctx-size --max-model-len --num-ctx --n-ctx --context-length --max-seq-len",
    "--temperature": "--temp",
    "--repetition-penalty": "--repeat-penalty",
    "--penalty-window": "--repeat-last-n",
    "--max-tokens": "--n-predict --predict --num-predict --max-new-tokens",
    "--seed": "-s",
    "--stop": "-r --reverse-prompt",
    "--system": "-sys --system-prompt",
    "--json-schema": "-j --json-schema-file --format",
    "--reasoning-effort": "--think",
    "--template": "--chat-template --chat-template-file",
    "--threads": "-t -tb --threads-batch --num-thread --n-threads",
    "--cores": "-C --cpu-mask -Cr --cpu-range",
    "--weights": "-q --quantization --dtype",
    "--kv": "-ctk -ctv --cache-type-k --cache-type-v --kv-cache-dtype",
    "--kv-memory": "--kv-cache-memory-bytes -cram --cache-ram",
    "--max-memory": "--gpu-memory-utilization --models-max",
    "--keep-alive": "--keepalive --sleep-idle-seconds",
    "--max-batch-tokens": "-b -ub --batch-size --ubatch-size --max-num-batched-tokens",
    "--max-batch-sequences": "-np --parallel --max-num-seqs",
    "--prefix-cache": "--enable-prefix-caching --cache-prompt",
    "--no-prefix-cache": "--no-enable-prefix-caching --no-cache-prompt",
    "--prompt-cache": "--slot-save-path",
    "--draft": "-md --model-draft --speculative-model --speculative-config",
    "--speculate": "--draft-max --num-speculative-tokens",
    "--gpu-layers": "-ngl --n-gpu-layers --num-gpu",
    "--ranks": "-tp --tensor-parallel-size",
    "--instances": "-dp --data-parallel-size",
    "--served-model-name": "-a --alias",
    "--allow-origin": "--allowed-origins",
}
_NEEDLESS = {
    "Name the model without a flag.": "-m --model -hf -hfr --hf-repo",
    "Give the prompt without a flag, after the model.": "-p --prompt",
    "Pipe the file to stdin instead.": "-f --file",
    "Leave it out: this command does not use a GPU.": "-ngl --n-gpu-layers --gpu-layers --num-gpu",
    "Leave it out: --gpu-layers puts whole layers on one GPU, which COREWISE_GPU chooses.": (
        "--device -dev -mg --main-gpu --gpu-memory-utilization "
        "-ts --tensor-split -ot --override-tensor -cmoe --cpu-moe -ncmoe --n-cpu-moe"
    ),
    "Leave it out: corewise does that by itself.": (
        "--jinja -fa --flash-attn -cb --cont-batching --no-mmap --metrics --embedding --embeddings --rerank "
        "--reranking --enable-auto-tool-choice --tool-call-parser --reasoning-parser --enable-chunked-prefill"
    ),
    "Leave it out: corewise never runs a model's own code.": "--trust-remote-code",
}


def advice_on(arguments: Sequence[str], known: Collection[str]) -> str | None:
    """A message about the first foreign flag. `known` are the command's own.

    It looks at the words as they were typed, since the parser reads `-ngl` as `-n gl`.
    """
    for argument in takewhile("--".__ne__, arguments):
        if (flag := argument.partition("=")[0]) in known:
            continue
        spelling = flag.replace("_", "-")
        for ours, theirs in _OURS.items():
            if ours in known and spelling in (ours, *theirs.split()):
                return f"No such option: {flag}. Use {ours}."
        for advice, theirs in _NEEDLESS.items():
            if spelling in theirs.split():
                return f"No such option: {flag}. {advice}"
    return None

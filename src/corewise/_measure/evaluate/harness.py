"""corewise as a model of lm-evaluation-harness. Importing this registers it there as `corewise`."""

import math
from collections import defaultdict
from itertools import islice
from typing import Any

import lm_eval.models  # noqa: F401  (lm-eval lists its own models only if it finds none registered)
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from corewise._engine.api import LLM
from corewise._engine.api.llm import model_of
from corewise._engine.api.loading import ModelSource
from corewise._errors import ContextError, CorewiseError
from corewise._measure.evaluate.likelihood import Likelihoods, Pair, likelihoods
from corewise._progress import progress
from corewise._text import ChatTemplate
from corewise._text.template import template_tokens

_GENERATED_AT_ONCE = 256
"""Four full batches, so that few steps are thin and the bar still moves."""


@register_model("corewise")
class CorewiseLM(TemplateLM):  # type: ignore[misc]
    """Tokenizes as lm-eval's `hf` model does. Where that would cut a prompt short, this raises an error."""

    def __init__(
        self,
        pretrained: str,
        *,
        add_bos_token: bool | None = None,
        max_gen_toks: int = 256,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
        **keywords: Any,
    ) -> None:
        """`keywords` are `LLM`'s. lm-eval gives every model batch sizes and a device; none is needed."""
        super().__init__()
        model = ModelSource.open(pretrained, keywords.get("revision"), keywords.get("lora"))
        self._name, self._tokenizer = str(pretrained), model.tokenizer
        self._template = ChatTemplate.load(model.checkpoint.text, keywords.get("template"))
        self._named = template_tokens(model.checkpoint.text)
        self._prefix = self._named.get("bos_token") or self._named.get("eos_token")
        self._adds_bos, self._max_gen_toks = add_bos_token is not False, max_gen_toks
        self.llm = LLM(pretrained, **keywords)
        self.description = "Scoring"
        self.computed_tokens = 0

    @property
    def eot_token_id(self) -> int:
        return self._id_of(self._named.get("eos_token"))

    @property
    def prefix_token_id(self) -> int:
        """What stands in for an empty context: the BOS that the tokenizer names, even if it adds none."""
        return self._id_of(self._prefix)

    @property
    def max_length(self) -> int:
        return self.llm.max_context

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._adds_bos and not (self._prefix and string.startswith(self._prefix))
        return self._tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without a generation prompt, the text ends where the last message does, to be continued."""
        if self._template is None:
            raise CorewiseError(f"{self._name} has no chat template. Give one as template, or apply none.")
        prompt = self._template.render(chat_history)
        if add_generation_prompt:
            return prompt
        last = chat_history[-1]["content"]
        for ending in (last, last.strip()):
            if ending.strip() and ending in prompt:
                return prompt[: prompt.rindex(ending) + len(ending)]
        raise CorewiseError(
            f"{self._template.name} does not show the last message, so it cannot be continued."
        )

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return list(super().loglikelihood(requests, disable_tqdm))

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        for (_context, text), _tokens, continuation in requests:
            if text and not continuation:  # it would be certain, and so beat every other choice
                raise CorewiseError(
                    f"The continuation {text!r:.80} merges into the last token of its context, so it has no "
                    "tokens to score. Put a space or a line break between them."
                )
        found = self._score([(context, continuation) for _, context, continuation in requests])
        results = list(zip(found.logprobs, found.greedy, strict=True))
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", request[0], result)
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [self._windows(request.args[0]) for request in requests]
        logprobs = iter(self._score([window for each in windows for window in each]).logprobs)
        return [math.fsum(islice(logprobs, len(each))) for each in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[int]] = defaultdict(list)
        for place, request in enumerate(requests):
            alike[repr(request.args[1])].append(place)
        texts = [""] * len(requests)
        with progress(self.description, len(requests)) as advance:
            for group in alike.values():
                for start in range(0, len(group), _GENERATED_AT_ONCE):
                    places = group[start : start + _GENERATED_AT_ONCE]
                    for place, text in zip(
                        places, self._generate([requests[p] for p in places]), strict=True
                    ):
                        texts[place] = text
                        self.cache_hook.add_partial("generate_until", requests[place].args, text)
                    advance(len(places))
        return texts

    def _score(self, pairs: list[Pair]) -> Likelihoods:
        found = likelihoods(model_of(self.llm), pairs, self.description)
        self.computed_tokens += found.computed_tokens
        return found

    def _windows(self, text: str) -> list[Pair]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
        return [make_disjoint_window(window) for window in windows]

    def _generate(self, requests: list[Instance]) -> list[str]:
        """For requests with the same settings."""
        keywords = dict(normalize_gen_kwargs(requests[0].args[1], self._max_gen_toks))
        del keywords["do_sample"]  # the temperature says it
        stop, max_tokens = [text for text in keywords.pop("until") if text], keywords.pop("max_gen_toks")
        prompts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        if (longest := max(map(len, prompts))) + max_tokens > self.max_length:
            raise ContextError(
                f"An item has {longest:,} tokens and may generate {max_tokens:,}, but the context holds "
                f"{self.max_length:,}. Use fewer examples, lower max_gen_toks or raise max_context."
            )
        keywords = {"temperature": 0, **keywords, "stop": stop, "max_tokens": max_tokens}
        outputs = self.llm.generate(prompts, **keywords)
        self.computed_tokens += sum(
            s.prompt_tokens - s.cached_tokens + max(0, s.generated_tokens - 1)
            for s in (o.stats for o in outputs)
        )
        return [output.text for output in outputs]

    def _id_of(self, special: str | None) -> int:
        if special is None:
            raise CorewiseError(
                f"{self._name} names no BOS or EOS token, which this task needs as a context."
            )
        return self._tokenizer.encode(special, add_special_tokens=False)[-1]

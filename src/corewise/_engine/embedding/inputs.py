"""From a caller's texts to checked sequences of tokens, and from those to a step's arrays."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corewise import _checks as check
from corewise._checkpoints import Checkpoint
from corewise._checkpoints.pipeline import Pipeline
from corewise._errors import ContextError, CorewiseError
from corewise._models.convert.calibration import CalibrationState
from corewise._models.convert.calibration_data import built_in_passages, check_ids
from corewise._models.graph.encoder import EncoderGraph
from corewise._models.graph.ops.base import Floats, Tensor
from corewise._models.graph.ops.pooling import PoolingShares
from corewise._text import Tokenizer
from corewise._text.encoder_tokenizer import Body, EncoderTokenizer, PairFrame, longest_first
from corewise._text.rerank_prompt import RerankPrompt
from corewise._text.tokenizer import check_unicode

Namer: TypeAlias = Callable[[int], str]
"""How a message names the text with this index, such as `texts[3]`."""

_TEXTS_AT_ONCE = 256


class EncodedText(NamedTuple):
    ids: NDArray[np.int32]
    is_truncated: bool = False
    unpooled: int = 0
    """How many tokens at its start the pooling leaves out."""
    second_type: int = 0
    """How many tokens at its end have the type of a pair's second text."""


class _Inputs:
    def __init__(
        self, checkpoint: Checkpoint, pipeline: Pipeline, tokenizer: EncoderTokenizer, context: int
    ) -> None:
        self.checkpoint, self.pipeline, self.tokenizer, self.context = (
            checkpoint,
            pipeline,
            tokenizer,
            context,
        )

    def choose_prompt(self, prompt: object = None, prompt_name: object = None) -> str:
        """As in sentence-transformers, every model has a `query` and a `document` prompt, perhaps empty."""
        if prompt is not None:
            if prompt_name is not None:
                raise CorewiseError("Both prompt and prompt_name are given. Drop one of them.")
            check_unicode(text := check.text("prompt", prompt), "prompt")
            return text
        if prompt_name is None:
            return self.pipeline.default_prompt
        own = self.pipeline.prompts
        document = own.get("document") or own.get("passage") or own.get("corpus") or ""
        prompts = {"query": "", **own, "document": document}
        return prompts[check.choice("prompt_name", prompt_name, prompts)]

    def _bodies(self, texts: Sequence[object], name: Namer, prompt: str = "") -> Iterator[Body]:
        checked = (prompt + _checked_text(text, name, index) for index, text in enumerate(texts))
        while some := list(islice(checked, _TEXTS_AT_ONCE)):
            yield from self.tokenizer.bodies(some, self.context)

    def _array(self, ids: list[int]) -> NDArray[np.int32]:
        check_ids(self.checkpoint, [ids])
        return np.array(ids, np.int32)

    def _too_long(self, subject: str, tokens: int, *, is_exact: bool = True) -> ContextError:
        return ContextError(
            f"{subject} has {'' if is_exact else 'more than '}{tokens:,} tokens, and the model takes "
            f"{self.context:,}. Split it, or ask for truncation."
        )


class TextInputs(_Inputs):
    def encode(
        self, texts: Sequence[object], name: Namer, *, truncate: bool, prompt: str = ""
    ) -> list[EncodedText]:
        tokenizer, unpooled, encoded = self.tokenizer, self._unpooled(prompt), []
        room = self.context - len(tokenizer.before) - len(tokenizer.after)
        for index, (ids, is_whole) in enumerate(self._bodies(texts, name, prompt)):
            if (is_long := len(ids) > room) and not truncate:
                raise self._too_long(name(index), len(ids) + self.context - room, is_exact=is_whole)
            framed = tokenizer.before + tokenizer.kept(ids, room) + tokenizer.after
            if len(framed) <= unpooled:
                raise CorewiseError(f"{name(index)} has no tokens, so this model gives it no vector.")
            encoded.append(EncodedText(self._array(framed), is_long, unpooled))
        return encoded

    def adopt_ids(self, ids: Sequence[object], subject: str, *, truncate: bool) -> EncodedText:
        """The model's own ids, with its special tokens among them."""
        last, after = self.checkpoint.config.vocab_size - 1, self.tokenizer.after
        if not ids:
            raise CorewiseError(f"{subject} has no tokens, so this model gives it no vector.")
        if (is_long := len(ids) > self.context) and not truncate:
            raise self._too_long(subject, len(ids))
        if is_long:
            ending = after if list(ids[len(ids) - len(after) :]) == after else []
            ids = [*ids[: self.context - len(ending)], *ending]
        return EncodedText(
            self._array([check.integer(f"Each id of {subject}", id, 0, last) for id in ids]), is_long
        )

    def samples(self, passages: list[str]) -> list[EncodedText]:
        return self.encode(passages, str, truncate=True)

    def _unpooled(self, prompt: str) -> int:
        if self.pipeline.pools_prompt or not prompt:
            return 0
        if "cls" in self.pipeline.pooling:
            raise CorewiseError(
                "Leaving the prompt out of CLS pooling is not supported. Use an empty prompt."
            )
        return len(self.tokenizer.before) + len(self.tokenizer.bodies([prompt], self.context)[0].ids)


class PairInputs(_Inputs):
    """A query with each of several documents: framed by special tokens, or written into a prompt."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        pipeline: Pipeline,
        tokenizer: EncoderTokenizer,
        context: int,
        *,
        is_prompted: bool,
    ) -> None:
        super().__init__(checkpoint, pipeline, tokenizer, context)
        self._form: PairFrame | RerankPrompt = (
            RerankPrompt(checkpoint.text, uses_chat_template=pipeline.uses_chat_template)
            if is_prompted
            else tokenizer.pair_frame()
        )

    def encode(
        self,
        query: object,
        documents: Sequence[object],
        name: Namer,
        *,
        truncate: bool,
        prompt: str = "",
        document_tokens: int | None = None,
    ) -> list[EncodedText]:
        """With `document_tokens`, each document is first cut to that many."""
        query = _checked_text(query, lambda _: "query", 0)
        if isinstance(self._form, RerankPrompt):
            texts = (_checked_text(text, name, index) for index, text in enumerate(documents))
            return [
                self._prompted(self._form, (prompt, query, text), name(index), truncate, document_tokens)
                for index, text in enumerate(texts)
            ]
        (before, between, after, second_type_from), kept = self._form, self.tokenizer.kept
        room, encoded = self.context - len(before + between + after), []
        ((first, is_query_whole),) = self.tokenizer.bodies([prompt + query], self.context)
        for index, (whole, is_whole) in enumerate(self._bodies(documents, name)):
            second = kept(whole, document_tokens or len(whole))
            counts = len(first), len(second)
            if (is_long := sum(counts) > room) and not truncate:
                tokens, is_exact = sum(counts) + self.context - room, is_query_whole and is_whole
                raise self._too_long(f"With the query, {name(index)}", tokens, is_exact=is_exact)
            counts = longest_first(*counts, room) if is_long else counts
            rest = between + kept(second, counts[1]) + after
            ids, second_type = before + kept(first, counts[0]) + rest, 0
            if second_type_from is not None:
                second_type = len(rest) - second_type_from
            encoded.append(EncodedText(self._array(ids), is_long or second != whole, second_type=second_type))
        return encoded

    def samples(self, passages: list[str]) -> list[EncodedText]:
        """Half of the queries are the first words of their own passage, and half those of another."""
        queries = (" ".join(passages[index - index % 2].split()[:6]) for index in range(len(passages)))
        pairs = zip(queries, passages, strict=True)
        return [self.encode(query, [passage], str, truncate=True)[0] for query, passage in pairs]

    def _prompted(
        self, form: RerankPrompt, fields: tuple[str, str, str], name: str, truncate: bool, most: int | None
    ) -> EncodedText:
        """Only the document is cut, so that the prompt still ends in its question."""
        instruction, query, document = fields

        def with_document(text: str) -> list[int]:
            prompt = form.render(instruction, query, text)
            return self._guarded_tokenizer.encode_traced(prompt, limit=2 * self.context + 1024)

        ((ids, is_whole),) = self.tokenizer.bodies([document], self.context)
        kept = min(len(ids), most or len(ids))
        if kept > self.context and not truncate:
            raise self._too_long(name, kept, is_exact=is_whole)
        kept = min(kept, self.context)
        while True:
            text = document if kept == len(ids) else self._guarded_tokenizer.decode(ids[:kept])
            if (excess := len(prompt_ids := with_document(text)) - self.context) <= 0:
                return EncodedText(self._array(prompt_ids), kept < len(ids))
            if not truncate:
                raise self._too_long(f"With the query, {name}", len(prompt_ids))
            if not kept:
                raise ContextError(
                    f"The query and its prompt have {len(prompt_ids):,} tokens, and the model takes "
                    f"{self.context:,}. Shorten the query."
                )
            kept = max(kept - excess, 0)

    @cached_property
    def _guarded_tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.checkpoint.text)


def _checked_text(text: object, name: Namer, index: int) -> str:
    if not isinstance(text, str):
        raise check.invalid(name(index), text, "a string")
    if not text.isascii():
        check_unicode(text, name(index))
    return text


def step_arrays(
    graph: EncoderGraph, texts: Sequence[EncodedText]
) -> tuple[list[int], NDArray[np.int64], dict[Tensor, Floats]]:
    """The arguments of `EncoderRunner.step`."""
    lengths = [len(text.ids) for text in texts]
    inputs: dict[Tensor, Floats] = {node: np.zeros((sum(lengths), 1), np.float32) for node in graph.inputs}
    for node, column in inputs.items():
        end = 0
        for length, text in zip(lengths, texts, strict=True):
            start, end = end, end + length
            if isinstance(node, PoolingShares):
                shares = range(text.unpooled + 1, length + 1) if node.rising else 1
                column[start + text.unpooled : end, 0] = shares
            elif text.second_type:
                column[end - text.second_type : end] = 1
    return lengths, np.concatenate([text.ids for text in texts], dtype=np.int64), inputs


def calibration_state(inputs: TextInputs | PairInputs, graph: EncoderGraph) -> CalibrationState:
    texts = inputs.samples(built_in_passages())
    return CalibrationState([text.ids.tolist() for text in texts], rows=step_arrays(graph, texts)[2])

"""`Embedder` and `Reranker`."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from corewise import _checks as check
from corewise._checkpoints.kinds import ModelKind
from corewise._engine.embedding.config import EncoderConfig
from corewise._engine.embedding.inputs import PairInputs, TextInputs
from corewise._engine.embedding.model import LoadedEncoder, sigmoid
from corewise._engine.embedding.source import EncoderSource
from corewise._engine.options import with_signature_of


class _Encoder:
    _KIND: ClassVar[ModelKind]

    @with_signature_of(EncoderConfig)
    def __init__(self, *model: Any, **options: Any) -> None:
        config = EncoderConfig(*model, **options)
        self._model = LoadedEncoder(config, EncoderSource.open(config.model, config.revision, [self._KIND]))

    @property
    def max_context(self) -> int:
        """The most tokens of a text, or of a query and a document together."""
        return self._model.inputs.context

    @property
    def weight_bytes(self) -> int:
        return self._model.weight_bytes

    @property
    def prompts(self) -> dict[str, str]:
        """The model's prompts, by the names that `prompt_name` takes."""
        return dict(self._model.source.pipeline.prompts)

    def close(self) -> None:
        """Frees the weights now. It also happens when nothing holds the model."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _truncates(self, truncate: bool | None) -> bool:
        return self._model.config.truncate if truncate is None else check.flag("truncate", truncate)


class Embedder(_Encoder):
    """A loaded embedding model. Any number of threads may call it at once; their texts share its steps.

    docs/embeddings.md describes every keyword.
    """

    _KIND = "embedding"

    @property
    def dimensions(self) -> int:
        return self._model.source.dimensions

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        truncate: bool | None = None,
    ) -> NDArray[np.float32]:
        """`[text, dimension]`, as sentence-transformers gives them. One string gives one vector."""
        inputs = self._model.inputs
        assert isinstance(inputs, TextInputs)
        encoded = inputs.encode(
            [texts] if isinstance(texts, str) else _listed("texts", texts),
            (lambda _: "The text") if isinstance(texts, str) else "texts[{}]".format,
            truncate=self._truncates(truncate),
            prompt=inputs.choose_prompt(prompt, prompt_name),
        )
        vectors = self._model.embed(
            encoded, dimensions=dimensions, normalize=check.flag("normalize", normalize)
        )
        return vectors.reshape(-1) if isinstance(texts, str) else vectors


class Reranker(_Encoder):
    """A loaded cross-encoder. Any number of threads may call it at once."""

    _KIND = "reranker"

    def score(
        self,
        query: str,
        documents: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool | None = None,
    ) -> NDArray[np.float32]:
        """A score for each document, as sentence-transformers' CrossEncoder gives it. Higher is better."""
        inputs = self._model.inputs
        assert isinstance(inputs, PairInputs)
        pairs = inputs.encode(
            query,
            _listed("documents", documents),
            "documents[{}]".format,
            truncate=self._truncates(truncate),
            prompt=inputs.choose_prompt(prompt, prompt_name),
        )
        logits = self._model.logits(pairs)
        return sigmoid(logits) if inputs.pipeline.applies_sigmoid else logits


def _listed(name: str, texts: object) -> list[object]:
    """A set would leave the results in no order that the caller knows."""
    if not isinstance(texts, Iterable) or isinstance(texts, str | bytes | Mapping | set | frozenset):
        raise check.invalid(name, texts, "a list of strings")
    return list(texts)

"""The prompt with which a language model judges a document, whose text can write no control token."""

import re
from collections.abc import Mapping

from corewise._errors import CorewiseError
from corewise._text.taint import join, trusted
from corewise._text.template import ChatTemplate
from corewise._text.vocabularies import TokenizerSource

_QWEN3 = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
"""What Qwen3-Reranker was trained on. Its first release has it only in its model card."""
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_FIELD = re.compile(r"\{(instruction|query|document)\}")


class RerankPrompt:
    def __init__(self, source: TokenizerSource, *, uses_chat_template: bool) -> None:
        self._template = ChatTemplate.load(source) if uses_chat_template else None
        stored = source.get("tokenizer.chat_template.rerank") if isinstance(source, Mapping) else None
        form = stored.replace(_QWEN3_INSTRUCTION, "{instruction}") if isinstance(stored, str) else _QWEN3
        self._pieces = _FIELD.split(form)
        """Literal text and the names of fields, in turn."""
        probe = self.render("", "the-query", "the-document")
        if (
            "the-query" not in probe
            or "the-document" not in probe
            or (uses_chat_template and not self._template)
        ):
            raise CorewiseError(
                "The reranker's template has no place for a query and a document. Fetch all of its files."
            )

    def render(self, instruction: str, query: str, document: str) -> str:
        """As `Traced` text. Without an `instruction`, the model's usual one applies."""
        if self._template:
            turns = [("system", instruction)] * bool(instruction) + [("query", query), ("document", document)]
            return self._template.traced_turns(turns)
        if instruction and "instruction" not in self._pieces[1::2]:
            raise CorewiseError("This reranker's prompt has no place for an instruction. Leave it out.")
        fields = {"instruction": instruction or _QWEN3_INSTRUCTION, "query": query, "document": document}
        return join(
            (fields[piece] if at % 2 else trusted(piece) for at, piece in enumerate(self._pieces)), ""
        )

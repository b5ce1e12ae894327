"""BERT's WordPiece: the longest known piece at the start of each word, and then again for the rest."""

from corewise._text.vocabularies.vocabulary import Json, Vocabulary

CONTINUATION = "##"


def pipeline(
    vocabulary: Vocabulary, unknown: str, *, lowercase: bool, strip_accents: bool | None, splits_chinese: bool
) -> Json:
    """With `strip_accents` of None, accents go if the text is lowercased."""
    if unknown not in (ids := vocabulary.ids()):
        raise ValueError("it has no token for unknown text")
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": splits_chinese}
    model = {"type": "WordPiece", "vocab": ids, "unk_token": unknown, "max_input_chars_per_word": 100}
    return {
        "normalizer": normalizer | {"lowercase": lowercase, "strip_accents": strip_accents},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": model | {"continuing_subword_prefix": CONTINUATION},
        "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True},
    }

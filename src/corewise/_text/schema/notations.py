"""The ways in which models write a call's arguments, other than as a JSON object.

Both the grammar (arguments.py) and the conversion to JSON (tools/readers.py) are built from these.
"""

import json
from typing import NamedTuple, TypeAlias


class Quotes(NamedTuple):
    """What stands around a string."""

    open: str
    close: str
    escapes: bool = False
    """Whether a backslash escapes, as in JSON. If not, a string cannot hold `close`."""

    def spell(self, text: str) -> str | None:
        if not self.escapes:
            return None if self.close in text else self.open + text + self.close
        marks = {"'": "'", '"': '"', self.close: "\\" + self.close}
        escaped = (marks.get(each) or json.dumps(each, ensure_ascii=False)[1:-1] for each in text)
        return self.open + "".join(escaped) + self.close


class Literals(NamedTuple):
    """`open KEY assign VALUE, ... close`, where a value shows its own type.

    Numbers, arrays and objects are as in JSON, and constants as in JSON or Python.
    """

    open: str
    assign: str
    close: str
    quotes: tuple[Quotes, ...]
    bare_keys: bool = False
    """Whether the keys of nested objects may go without quotes too."""


class Tags(NamedTuple):
    """`before_key KEY after_key VALUE value_end` for each argument, and then `close`.

    All but `value_end` are regexes. A string is written as it is and any other value as in `PYTHON`, so only
    the schema tells them apart.
    """

    before_key: str
    after_key: str
    value_end: str
    close: str


Notation: TypeAlias = Literals | Tags

PYTHON = Literals("(", "=", ")", (Quotes('"', '"', escapes=True), Quotes("'", "'", escapes=True)))

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_WORD = r"""[^\x00-\x20,:=(){}\[\]<"']+"""
BARE_KEY = f"{_WORD}( {_WORD})*"
TAG_KEY = r'[^\x00-\x1F<>"]+'

"""Compiles a JSON Schema into a Lark grammar, all of whose sentences satisfy it.

    document.py  text -> `Schema`: keywords checked, references resolved
    values.py    `Schema` -> `ValueSet`: disjunctive normal form, with objects closed and dead ends removed
    one_of.py    proves that the branches of each oneOf exclude one another
    rules.py     `ValueSet` -> Lark, with numbers.py and strings.py
    relax.py     widens a `Schema` until it compiles, for a tool that is not strict
    arguments.py as rules.py, for a tool's arguments in one of notations.py, where a model writes no JSON

llguidance has a compiler of its own, but it holds numbers as doubles, fixes the order of properties, and
takes 29 February in any year.
"""

from corewise._text.schema.document import parse_schema, schema_text
from corewise._text.schema.rules import RuleWriter, expand
from corewise._text.schema.size import SizeLimit
from corewise._text.schema.values import ValueSet

__all__ = ["RuleWriter", "SizeLimit", "ValueSet", "expand", "parse_schema", "schema_text"]

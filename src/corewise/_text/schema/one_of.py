"""A grammar can only offer the branches of a oneOf, so it is enforced where no output could fit two."""

from collections.abc import Iterable
from dataclasses import replace

from corewise._errors import CorewiseError
from corewise._files import MAX_JSON_DEPTH
from corewise._text.schema.document import Count, Scalar, Schema
from corewise._text.schema.numbers import NumberSet
from corewise._text.schema.size import SizeLimit
from corewise._text.schema.strings import StringSet
from corewise._text.schema.values import ArraySet, Exclusion, ObjectSet, Option, ValueSet


def check_exclusive(exclusions: Iterable[Exclusion], size: SizeLimit) -> None:
    prover = _DisjointnessProver()
    for options, clause, own, where in exclusions:
        size.add(len(options) * len(clause.branches) / 10)
        for rival, branch in enumerate(clause.branches):
            if rival != own and not all(prover.rules_out(branch, option) for option in options):
                raise CorewiseError(
                    f"json_schema has a oneOf at {where:.200} whose branches {own} and {rival} may both fit "
                    "one value, which cannot be enforced. Use anyOf, or give each branch a required property "
                    "with its own const."
                )


class _DisjointnessProver:
    """Proves that a schema accepts no value of an option. False means only that no proof was found."""

    def __init__(self) -> None:
        self._known: dict[tuple[Schema, Option], bool] = {}

    def rules_out(self, schema: Schema, option: Option, depth: int = MAX_JSON_DEPTH) -> bool:
        if schema.scalars is not None and isinstance(option, Scalar):
            return option not in schema.scalars
        if depth == 0:
            return False
        if (schema, option) not in self._known:
            self._known[schema, option] = False  # a proof may not rest on itself
            self._known[schema, option] = any(
                all(self.rules_out(branch, option, depth - 1) for branch in clause.branches)
                for clause in schema.clauses
            ) or self._own_keywords_rule_out(schema, option, depth - 1)
        return self._known[schema, option]

    def _own_keywords_rule_out(self, schema: Schema, option: Option, depth: int) -> bool:
        def rules_out(part: Schema | None, value: ValueSet) -> bool:
            return part is not None and all(self.rules_out(part, each, depth) for each in value.options)

        match option:
            case Scalar(type="integer" | "number"):
                bounds = NumberSet(lower=tuple(schema.lower), upper=tuple(schema.upper))
                return option.type not in schema.types or option.value not in bounds
            case Scalar(type="string"):
                length = Count(len(option.value), len(option.value))
                return "string" not in schema.types or Count.common([schema.length, length]).empty
            case Scalar():
                return option.type not in schema.types
            case NumberSet():
                if schema.scalars is not None:
                    numbers = (each.value for each in schema.scalars if each.type in ("integer", "number"))
                    return not any(number in replace(option, divisors=()) for number in numbers)
                lower, upper = (*option.lower, *schema.lower), (*option.upper, *schema.upper)
                apart = any(
                    not (a.admits(b.value) and b.negated().admits(-a.value)) for a in lower for b in upper
                )
                return apart or "integer" not in schema.types
            case StringSet():
                if schema.scalars is not None:
                    return not any(each.value in option for each in schema.scalars if each.type == "string")
                return "string" not in schema.types or Count.common([schema.length, option.length]).empty
            case ArraySet():
                count = Count.common([schema.item_count, option.count])
                values = enumerate([*option.prefix, option.rest][: count.least])
                return (
                    "array" not in schema.types
                    or count.empty
                    or any(rules_out(schema.item(index), value) for index, value in values)
                )
            case ObjectSet():
                lacks = not option.unlisted and any(name not in option.properties for name in schema.required)
                others = None if schema.pattern_properties else schema.additional_properties
                return (
                    "object" not in schema.types
                    or lacks
                    or any(
                        rules_out(schema.properties.get(name, others), option.properties[name])
                        for name in option.properties
                        if name in option.required or name in schema.required
                    )
                )

"""Divides the keys that an object does not list by the patternProperties that they match."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from corewise._text.lark import Language
from corewise._text.schema.size import PATTERN_PARTS, SizeLimit
from corewise._text.schema.strings import ANY_KEY, UNESCAPED_KEY, key_literal, matching_strings, reading


class KeyClass(NamedTuple):
    terminal: str
    patterns: frozenset[str]
    """Its keys match these and no others, in any validator."""
    supply: int
    """How many keys it has, or at least as many as the object could need."""


def key_classes(
    listed: Iterable[str], patterns: Collection[str], needed: int, size: SizeLimit, where: str
) -> list[KeyClass]:
    """The classes that are not empty, each counted up to `needed`."""
    unlisted = f" & ~({names})" if (names := " | ".join(map(key_literal, listed))) else ""
    if not patterns:
        return [KeyClass(ANY_KEY + unlisted, frozenset(), needed)]

    def unless_empty(terminal: str, *matched: str) -> list[KeyClass]:
        size.add(PATTERN_PARTS + (len(terminal) + needed) / 20)
        keys = Language(f"start: KEY\nKEY: {terminal}", f"json_schema's patternProperties at {where:.200}")
        return [KeyClass(terminal, frozenset(matched), supply)] if (supply := keys.count(needed)) else []

    anything = unmatched = UNESCAPED_KEY + unlisted
    classes: list[KeyClass] = []
    earlier: list[str] = []
    for pattern in patterns:
        narrow, wide = matching_strings(reading(pattern)), matching_strings(reading(pattern, wide=True))
        overlaps = earlier and unless_empty(f"{anything} & {wide} & ({' | '.join(earlier)})")
        if overlaps:
            undivided, classes = classes, []
            for terminal, matched, _ in undivided:
                classes += unless_empty(f"{terminal} & {narrow}", *matched, pattern)
                classes += unless_empty(f"{terminal} & ~{wide}", *matched)
        classes += unless_empty(f"{unmatched if overlaps else anything} & {narrow}", pattern)
        unmatched += f" & ~{wide}"
        earlier.append(wide)
    return classes + unless_empty(unmatched)

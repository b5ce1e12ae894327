"""State that only one instance has, such as a stored response, is found by a tag at the end of its id."""

import os
import re

INSTANCE_VARIABLE = "COREWISE_INSTANCE"
"""The supervisor sets it to each instance's index."""

EVERY_INSTANCE = "corewise-every-instance"
"""A response with this header has the front repeat its request to the other instances, as an unload needs."""


def instance_tag() -> str:
    """Empty in a server that has no instances."""
    index = os.environ.get(INSTANCE_VARIABLE)
    return "" if index is None else f"_i{index}"


def tagged_instance(identifier: object) -> int | None:
    match = isinstance(identifier, str) and re.search(r"_i([0-9]{1,3})\Z", identifier[-8:])
    return int(match[1]) if match else None

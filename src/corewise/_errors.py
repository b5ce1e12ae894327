"""The exceptions that corewise raises, and how their messages spell sizes."""


class CorewiseError(Exception):
    """A fault of the caller, a file or the machine. The message names the cause and what to do."""

    __module__ = "corewise"


class EngineError(CorewiseError):
    """The engine has failed or was closed. The request was not at fault, and no other can succeed."""

    __module__ = "corewise"


class ContextError(CorewiseError):
    """A prompt, or a text to embed, has more tokens than the model's context holds."""

    __module__ = "corewise"


class WeightsError(CorewiseError):
    """The model's output is not finite, so its weights are corrupt."""


def format_bytes(count: float) -> str:
    """A size in decimal units: `957 MB`, `6.8 GB`."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{1 if count < 100 * size else 0}f} {unit}"
    return f"{count:.0f} B"

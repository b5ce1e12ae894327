"""The worker process: it calls methods of an `InProcessBench`."""

from collections.abc import Iterator
from typing import Any

from corewise._errors import CorewiseError
from corewise._runtime.processes import serve_parent


def _replies(requests: Iterator[Any]) -> Iterator[object]:
    from corewise._measure.bench.llm.in_process import InProcessBench

    try:
        local = InProcessBench(next(requests))
        with local.llm:
            yield local.settings()
            for method, *arguments in requests:
                yield getattr(local, method)(*arguments)
    except CorewiseError as error:
        yield CorewiseError(str(error))


if __name__ == "__main__":
    serve_parent(_replies)

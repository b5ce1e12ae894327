"""The worker process: it calls methods of an `InProcessBench`, with pickles on stdin and stdout."""

import os
import pickle
import sys
from contextlib import suppress

from corewise._errors import CorewiseError


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # anything that a library prints goes to stderr, and not into the replies

    def reply(value: object) -> None:
        pickle.dump(value, replies)
        replies.flush()

    from corewise._measure.bench.llm.in_process import InProcessBench

    try:
        local = InProcessBench(pickle.load(sys.stdin.buffer))
        with local.llm:
            reply(local.settings())
            while True:
                method, *arguments = pickle.load(sys.stdin.buffer)
                reply(getattr(local, method)(*arguments))
    except CorewiseError as error:
        reply(CorewiseError(str(error)))


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        main()

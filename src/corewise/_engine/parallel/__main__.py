"""What mpiexec starts: `python -m corewise._engine.parallel SOCKET`.

mpiexec takes no notice of a rank that ends before it has started MPI, and the others then wait for ever. So
that comes first, and has a time limit.
"""

import os
import signal
import socket
import sys
import threading

from corewise._engine.parallel.launch import START_S
from corewise._engine.parallel.mpi import World
from corewise._engine.parallel.protocol import Channel, wait_for_hangup
from corewise._engine.parallel.worker import dismiss, follow, lead
from corewise._errors import CorewiseError

_GRACE_S = 2


def main(address: str) -> None:
    signal.alarm(2 * START_S)
    world = World(sys.stdout)  # which mpiexec passes on to the driver
    signal.alarm(0)
    if world.rank:
        follow(world)
        return
    connection, is_done = socket.socket(socket.AF_UNIX), threading.Event()
    if connection.connect_ex(address):
        raise CorewiseError(
            "Rank 0 cannot reach its caller. The first of nodes must be the caller's machine."
        )
    threading.Thread(target=_end_with, args=(connection, is_done), daemon=True).start()
    lead(world, Channel(connection))
    is_done.set()
    dismiss(world)


def _end_with(connection: socket.socket, is_done: threading.Event) -> None:
    """The driver may go while this rank is busy loading. mpiexec then ends the others."""
    wait_for_hangup(connection)
    if not is_done.wait(_GRACE_S):
        os._exit(1)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except CorewiseError as error:
        print(f"error: {error}", flush=True)
        os._exit(2)

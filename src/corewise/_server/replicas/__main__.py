"""The main module of an instance's process. `supervisor` describes its stdin and stdout."""

import asyncio
import json
import logging
import os
import shutil
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError
from corewise._runtime.placement import place
from corewise._runtime.topology import detect_topology
from corewise._server.http.listening import HttpServer, run
from corewise._server.on_demand import PoolConfig, open_pool
from corewise._server.replicas.link import instance_app, listen_privately
from corewise._server.replicas.supervisor import HEARTBEAT_S, ReplicaConfig
from corewise._server.service import ServiceOptions


class StatusPipe(logging.Handler):
    """Takes stdout for itself. Whatever else is printed goes to stderr."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._pipe = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def report(self, kind: str, value: object = None) -> None:
        assert self.lock
        with self.lock, suppress(OSError):  # the front has gone, and this process is about to
            print(json.dumps([kind, value]), file=self._pipe, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        self.report("logged", [record.levelno, self.format(record)])


class InstanceServer(HttpServer):
    """Its heartbeat, which goes on while it drains, shows that both the event loop and the engine run."""

    def __init__(self, config: ReplicaConfig, token: str, pipe: StatusPipe) -> None:
        log, pool = partial(pipe.report, "request"), PoolConfig(*config.pool) if config.pool else None
        self._opened = open_pool(  # never closed, since the process ends with it
            pool, EngineConfig(**config.arguments), config.name, ServiceOptions(*config.options), log
        )
        self._pipe, self._models = pipe, self._opened.__enter__()
        pipe.report("loaded", self._models.digest)
        app = instance_app(self._models, token, log)
        super().__init__(app, self._models.check, on_stop=partial(pipe.report, "stopping"))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._beating = asyncio.create_task(self._beat(self._listener.getsockname()))

    async def _beat(self, address: object) -> NoReturn:
        while True:
            is_reachable = not isinstance(address, str) or Path(address).exists()  # /tmp may be cleaned
            if not self._models.is_stuck() and (is_reachable or self.should_exit):
                self._pipe.report("heartbeat", self._models.warm_names())
            await asyncio.sleep(HEARTBEAT_S)


def serve(config: ReplicaConfig, token: str, folder: Path, pipe: StatusPipe) -> None:
    server = InstanceServer(config, token, pipe)
    listener, address = listen_privately(folder)
    # The model pins only its own threads. Those that tokenize and write must keep off others' cores too.
    with place(detect_topology(), cores=config.arguments["cores"], numa=config.arguments["numa"]).applied():
        run(server, listener, on_ready=partial(pipe.report, "ready", address))


def exit_now(folder: str, status: int) -> NoReturn:
    """At once, whatever the other threads are doing: an instance has nothing to save."""
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)


def exit_with_front(folder: str) -> None:
    while os.read(0, 1):
        pass
    exit_now(folder, 0)


def main() -> None:
    if not (line := sys.stdin.readline()).endswith("\n"):
        return
    config, token, folder = json.loads(line)
    threading.Thread(target=exit_with_front, args=(folder,), daemon=True).start()
    pipe = StatusPipe()
    logging.getLogger("corewise").addHandler(pipe)
    try:
        serve(ReplicaConfig(*config), token, Path(folder), pipe)
    except CorewiseError as error:
        pipe.report("error", str(error))
        exit_now(folder, 1)
    exit_now(folder, 0)


if __name__ == "__main__":
    main()

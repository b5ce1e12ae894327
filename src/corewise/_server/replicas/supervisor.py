"""Divides the machine between instances, starts their processes, and restarts those that end or freeze.

An instance reads its config from stdin, so that no command line shows a secret, and exits when stdin closes,
so that it never outlives the front. It reports on stdout, as one JSON array `[kind, value]` a line.
"""

import json
import logging
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import suppress
from subprocess import PIPE
from time import monotonic
from typing import Any, NamedTuple, Self

from corewise._engine.api.kinds import open_model, opener_of
from corewise._engine.config import EngineConfig
from corewise._errors import CorewiseError, EngineError
from corewise._runtime.placement import partition_machine
from corewise._runtime.processes import ChildProcess, environment_without_keys, python_command
from corewise._runtime.topology import detect_topology
from corewise._server.affinity import INSTANCE_VARIABLE
from corewise._server.http.access_log import Log
from corewise._server.on_demand import DEFAULT_SHARE, PoolConfig
from corewise._server.replicas.link import InstanceHandle
from corewise._server.service import ServiceOptions

COMMAND = python_command("corewise._server.replicas")
_EXIT_S = 5

HEARTBEAT_S = 1.0
UNRESPONSIVE_BEATS = 5
"""After so many missed in a row, an instance gets no new requests and does not count as healthy."""
FROZEN_BEATS = 20

FIRST_DELAY_S = 0.5
"""Before a restart. It doubles each time, until an instance has run for `_STEADY_S`."""
_MAX_DELAY_S = 30.0
_STEADY_S = 60.0
MAX_FAILED_STARTS = 5
"""In a row. Crashes after a good start do not count, or a client could end an instance for good."""

_log = logging.getLogger("corewise")


class ReplicaConfig(NamedTuple):
    arguments: dict[str, Any]
    """Of `LLM`, as JSON can hold them."""
    name: str
    options: Sequence[Any]
    """A `ServiceOptions`."""
    pool: Sequence[Any] | None = None
    """A `PoolConfig`, for models that are loaded on demand."""

    @property
    def placement(self) -> str:
        keys = ("cores", "numa", "threads")
        return " ".join(f"{key}={value}" for key in keys if (value := self.arguments[key]))


def plan_instances(
    arguments: Mapping[str, Any],
    count: int | str,
    *,
    name: str,
    options: ServiceOptions | None = None,
    pool: PoolConfig | None = None,
) -> list[ReplicaConfig]:
    """`cores`, `numa` and a pool's budget are divided between the instances. All else applies to each.

    Memory is planned now, before any is taken, so that all have the same context, and at every start.
    """
    if spanning := [key for key in ("ranks", "nodes") if arguments.get(key) not in (None, 1)]:
        raise CorewiseError(
            f"--instances does not go with --{spanning[0]}. Instances each hold the whole model, and "
            "serve more requests; ranks divide one model, and answer each sooner. Choose one."
        )
    shares = partition_machine(
        detect_topology(), count, cores=arguments.get("cores"), numa=arguments.get("numa", "auto")
    )
    threads = arguments.get("threads")
    if any(share.oversubscribed or (threads or 1) > share.threads for share in shares):
        _log.warning("The instances have more threads than cores, which is slow. Use fewer of either.")
    memory_bytes = min(share.memory_bytes for share in shares)
    config = EngineConfig(**arguments)
    if pool:
        budget_bytes = pool.budget_bytes / len(shares) if pool.budget_bytes else DEFAULT_SHARE * memory_bytes
        pool = pool._replace(budget_bytes=max(1, int(budget_bytes)))
    else:
        config = open_model(opener_of(config), config).within_memory(memory_bytes, "each instance")
    arguments = config.as_dict()
    return [
        ReplicaConfig(
            {**arguments, "cores": share.cores, "numa": share.numa, "threads": threads or share.threads},
            name,
            options or ServiceOptions(),
            pool,
        )
        for share in shares
    ]


class InstanceProcess:
    def __init__(self, config: ReplicaConfig, index: int) -> None:
        self.token, self._folder = secrets.token_urlsafe(32), tempfile.mkdtemp(prefix="corewise-")
        try:
            self.child = ChildProcess(
                COMMAND,
                detached=True,
                grace_s=_EXIT_S,
                stdin=PIPE,
                stdout=PIPE,
                env=environment_without_keys() | {INSTANCE_VARIABLE: str(index)},
            )
        except OSError:
            shutil.rmtree(self._folder)
            raise
        assert self.child.stdin
        assert self.child.stdout
        self.pid, self._stdin, self._stdout = self.child.pid, self.child.stdin, self.child.stdout
        self._first_line = json.dumps([config, self.token, self._folder]).encode() + b"\n"

    def reports(self) -> Iterator[tuple[str, Any]]:
        """Sends the config, and then yields reports until the process ends."""
        with suppress(OSError, ValueError):  # it has ended already, or been stopped
            self._stdin.write(self._first_line)
            self._stdin.flush()
        with self._stdout:
            for line in self._stdout:
                with suppress(ValueError):  # cut short by its end
                    yield json.loads(line)

    def stop(self) -> None:
        """Abandons its requests. Any thread may call this, at any time."""
        self.child.stop()
        shutil.rmtree(self._folder, ignore_errors=True)


class Watchdog(threading.Thread):
    """It counts missed heartbeats and not seconds, so time in which the front did not run either is free.

    An instance has no heartbeat while it loads, which may take hours. Then it only must not be stopped.
    """

    def __init__(self, process: InstanceProcess) -> None:
        super().__init__(name="corewise-watchdog", daemon=True)
        self._process, self._done = process, threading.Event()
        self._is_loading, self._missed = True, 0
        self.has_killed = False

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self.join()

    @property
    def is_responsive(self) -> bool:
        return self._missed < UNRESPONSIVE_BEATS

    def beat(self) -> None:
        self._is_loading, self._missed = False, 0

    def run(self) -> None:
        while not self._done.wait(HEARTBEAT_S):
            self._missed = (
                0 if self._is_loading and not self._process.child.is_suspended else self._missed + 1
            )
            if self._missed >= FROZEN_BEATS:
                self.has_killed = True
                self._process.child.kill()
                return


class Supervisor:
    """Entering it returns once every instance is ready, and leaving it ends them all at once."""

    def __init__(self, configs: Sequence[ReplicaConfig], *, log: Log = lambda line: None) -> None:
        """`log` gets the line of each request that an instance has ended, on one of the threads."""
        self._retired = threading.Event()
        digests: list[str] = []
        self._monitors = [
            _InstanceMonitor(index, config, log, self._retired, digests)
            for index, config in enumerate(configs)
        ]

    def __enter__(self) -> Self:
        try:
            # The first goes alone, so that one downloads, converts and compiles, and one tells of a mistake.
            for wave in (self._monitors[:1], self._monitors[1:]):
                for monitor in wave:
                    monitor.start()
                for start in as_completed(monitor.first_start for monitor in wave):
                    start.result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.retire()
        for monitor in self._monitors:
            monitor.stop()

    @property
    def restarts(self) -> list[int]:
        return [monitor.restarts for monitor in self._monitors]

    @property
    def pids(self) -> list[int]:
        """Of each instance's latest process."""
        return [monitor.process.pid for monitor in self._monitors if monitor.process]

    def ready(self) -> list[InstanceHandle]:
        return [instance for monitor in self._monitors if (instance := monitor.instance)]

    def expects_more(self) -> bool:
        """Whether an instance that is down may yet come back."""
        return not self._retired.is_set() and any(monitor.is_alive() for monitor in self._monitors)

    def retire(self) -> None:
        """From now on, an instance that ends is not replaced."""
        self._retired.set()

    def check(self) -> None:
        if not self._retired.is_set() and not self.expects_more():
            raise EngineError(
                "No instance is left, since none could be started again. The log has the causes."
            )


class _InstanceMonitor(threading.Thread):
    def __init__(
        self, index: int, config: ReplicaConfig, log: Log, retired: threading.Event, digests: list[str]
    ) -> None:
        """`digests` is shared, and gets that of the model which the first instance loads."""
        super().__init__(name=f"corewise-instance-{index}", daemon=True)
        self._index, self._config, self._log, self._retired = index, config, log, retired
        self._digests, self._launching = digests, threading.Lock()
        self.first_start: Future[None] = Future()
        self.process: InstanceProcess | None = None
        self._serving: tuple[InstanceHandle, Watchdog] | None = None
        self.restarts = 0

    @property
    def instance(self) -> InstanceHandle | None:
        """If it takes requests now."""
        serving = self._serving
        return serving[0] if serving and serving[1].is_responsive else None

    def run(self) -> None:
        delay_s, failed_starts = FIRST_DELAY_S, 0
        while True:
            served_s, cause = self._run_process()
            if not self.first_start.done():
                self.first_start.set_exception(CorewiseError(f"Instance {self._index} cannot start. {cause}"))
                return
            if self._retired.is_set():
                return
            failed_starts = failed_starts + 1 if served_s is None else 0
            if failed_starts == MAX_FAILED_STARTS:
                _log.error(f"Instance {self._index} is given up after {failed_starts} failed starts. {cause}")
                return
            delay_s = FIRST_DELAY_S if (served_s or 0) > _STEADY_S else delay_s
            _log.warning(f"Instance {self._index} has stopped, and starts again in {delay_s:g} s. {cause}")
            if self._retired.wait(delay_s):
                return
            delay_s = min(2 * delay_s, _MAX_DELAY_S)
            self.restarts += 1

    def stop(self) -> None:
        with self._launching:
            if self.process:
                self.process.stop()
        if self.is_alive():
            self.join()

    def _run_process(self) -> tuple[float | None, str]:
        """Runs a process to its end. Returns for how long it served, if it came to that, and why it ended."""
        with self._launching:
            if self._retired.is_set():
                return None, "The server is stopping."
            try:
                process = self.process = InstanceProcess(self._config, self._index)
            except OSError as error:
                return None, f"The system refused it a process or a temporary folder: {error}."
        instance, ready_at, cause = None, None, None
        with Watchdog(process) as watchdog:
            for report in process.reports():
                match report:
                    case "loaded", digest if not self._digests:
                        self._digests.append(digest)
                    case "loaded", digest if digest not in self._digests:
                        cause = (
                            "The model has changed since the server started. Restart the server to serve it."
                        )
                        break
                    case "ready", address:
                        instance, ready_at = InstanceHandle(self._index, address, process.token), monotonic()
                        self._announce(instance, watchdog)
                    case "heartbeat", models:
                        watchdog.beat()
                        if instance and models is not None:
                            instance.models = frozenset(models)
                    case "stopping", _:
                        self._serving = None
                    case "request", line:
                        self._log(f"{line} instance={self._index}")
                    case "logged", (level, text):
                        _log.log(level, f"Instance {self._index}: {text}")
                    case "error", message:
                        cause = message
        self._serving = None
        process.stop()
        if watchdog.has_killed:  # one of its requests may have frozen it, so this counts as its own fault
            cause = f"It was frozen for {FROZEN_BEATS * HEARTBEAT_S:g} s, and has been killed."
        elif instance:
            instance.was_killed = process.child.was_killed
        return (
            None if ready_at is None else monotonic() - ready_at,
            cause or f"It {process.child.exit_reason()}.",
        )

    def _announce(self, instance: InstanceHandle, watchdog: Watchdog) -> None:
        watchdog.beat()
        self._serving = instance, watchdog
        if self.first_start.done():
            _log.warning(f"Instance {self._index} is running again.")
        else:
            self.first_start.set_result(None)

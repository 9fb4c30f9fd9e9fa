"""Workers on a Ray cluster. An actor starts the ordinary worker on its node, and carries that one's channel."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from tracekit.common.errors import InputError, TracekitError
from tracekit.replayer.driver.launch import LocalWorker, Worker
from tracekit.replayer.http.clock import wall_lead_ns
from tracekit.run.schema import WorkerInfo

_PLACEMENT_S = 120
_PINGS = 50
_SLICE = 4 << 20


class Relay:
    """The actor."""

    def __init__(self) -> None:
        self._worker = LocalWorker()

    def node(self) -> str:
        import ray

        return str(ray.util.get_node_ip_address())

    def monotonic_ns(self) -> int:
        return time.monotonic_ns()

    def wall_lead_ns(self) -> int:
        return wall_lead_ns()

    def send(self, data: bytes) -> None:
        self._worker.socket.sendall(data)

    def receive(self) -> bytes:
        """All that has come, since each call is a round trip. Empty once the worker has gone."""
        pieces = [self._worker.socket.recv(_SLICE)]
        with suppress(BlockingIOError):
            while pieces[-1] and sum(map(len, pieces)) < _SLICE:
                pieces.append(self._worker.socket.recv(_SLICE, socket.MSG_DONTWAIT))
        return b"".join(pieces)


def clock_offset(
    remote_time_ns: Callable[[], int], local_time_ns: Callable[[], int] = time.monotonic_ns
) -> tuple[int, int]:
    """The remote clock less the local one, and the most that it can be wrong by, from the quickest of many pings."""
    pings = [(local_time_ns(), remote_time_ns(), local_time_ns()) for _ in range(_PINGS)]
    before, remote, after = min(pings, key=lambda ping: ping[2] - ping[0])
    return remote - (before + after) // 2, (after - before + 1) // 2


class RayWorker:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor
        self.lead_ns, error_ns = clock_offset(lambda: ray.get(actor.monotonic_ns.remote()))
        offset_ns = self.lead_ns + ray.get(actor.wall_lead_ns.remote()) - wall_lead_ns()
        if abs(offset_ns) <= error_ns:  # wall clocks kept by NTP or PTP may well agree better than a ping can show
            self.lead_ns, offset_ns = self.lead_ns - offset_ns, 0
        self.info = WorkerInfo(node=ray.get(actor.node.remote()), clock_offset_ns=offset_ns, clock_error_ns=error_ns)
        self.socket, self._near_end = socket.socketpair()
        for carry in (self._carry_out, self._carry_back):
            threading.Thread(target=carry, daemon=True).start()

    def close(self) -> None:
        self.socket.close()
        self._ray.kill(self._actor)

    def _carry_out(self) -> None:
        with suppress(OSError, self._ray.exceptions.RayError):
            while data := self._near_end.recv(_SLICE):
                self._ray.get(self._actor.send.remote(data))

    def _carry_back(self) -> None:
        with self._near_end, suppress(OSError):
            with suppress(self._ray.exceptions.RayError):
                while data := self._ray.get(self._actor.receive.remote()):
                    self._near_end.sendall(data)
            self._near_end.shutdown(socket.SHUT_RDWR)


@contextmanager
def ray_workers(address: str, count: int) -> Iterator[list[Worker]]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs the package ray. Install tracekit's extra of that name, on every node.") from None
    with ExitStack() as stack:
        try:
            if not ray.is_initialized():
                ray.init(address, log_to_driver=False, logging_level="error")
                stack.callback(ray.shutdown)
            # Ray runs its actors at nice 15, and the worker would inherit that and lose its core to anything else.
            not_niced = {"env_vars": {"RAY_worker_niceness": "0"}}
            relay = ray.remote(num_cpus=1, max_concurrency=3, scheduling_strategy="SPREAD", runtime_env=not_niced)(
                Relay
            )
            actors = [relay.remote() for _ in range(count)]
            ray.get([actor.node.remote() for actor in actors], timeout=_PLACEMENT_S)
            workers: list[Worker] = [stack.enter_context(closing(RayWorker(ray, actor))) for actor in actors]
        except ray.exceptions.GetTimeoutError:
            raise TracekitError(f"Ray found no {count} free CPUs in {_PLACEMENT_S} s. Use fewer --workers.") from None
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise TracekitError(f"Cannot start workers on Ray: {reason}\nEvery node needs this tracekit.") from None
        yield workers

"""The processes that share a model. The first serves HTTP and tells the others each step.

JAX's collectives carry the tensors, but wait for a lost process without end. So steps and heartbeats have a
connection of their own.
"""

import contextlib
import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait

import jax
import numpy as np
from jax.experimental import multihost_utils

from hloserve.model.devices import ask_for_devices, find_devices
from hloserve.model.errors import InputError
from server.engine.options import Cluster, Options

logger = logging.getLogger("hloserve")

SILENCE_SECONDS = 15  # After this long without a heartbeat, a process counts as lost.
_JOIN_SECONDS = 300
_EXIT_DELAY_SECONDS = 10  # For which the first process answers 503 before it exits.
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_BEAT, _STOP = b"b", b"s"  # Shorter than any step.


class Peers:
    """The devices of a model, and the processes that hold them. This base class is one process by itself."""

    count, is_first = 1, True

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self.devices = list(devices)
        self.on_loss: Callable[[str], None] = lambda reason: None
        self.is_asked_to_stop = False  # By another process.

    def gather(self, value: int) -> list[int]:
        """The value of every process."""
        return [value]

    def send(self, message: np.ndarray) -> None:
        pass

    def close(self) -> None:
        pass


class ClusterPeers(Peers):
    """Several processes, each connected to the first."""

    def __init__(self, cluster: Cluster, options: Options) -> None:
        self.count, self.is_first = cluster.processes, cluster.process_id == 0
        super().__init__(_join(cluster, options))
        self._is_closed, self._sending = False, threading.RLock()
        try:
            self._connections = self._connect(cluster.host)
        except OSError as error:
            raise InputError(f"the processes cannot reach each other at {cluster.host}: {error}") from error
        threading.Thread(target=self._watch_heartbeats if self.is_first else self._send_heartbeats, daemon=True).start()

    def gather(self, value: int) -> list[int]:
        words = multihost_utils.process_allgather(np.array([value], np.uint64).view(np.uint32))
        return np.ascontiguousarray(words).view(np.uint64).ravel().tolist()

    def send(self, message: np.ndarray) -> None:
        self._send(message.tobytes())

    def messages(self) -> Iterator[np.ndarray]:
        """The first process's messages, until it stops. A signal to this process asks it to."""
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, lambda *_: self._send(_STOP))
        try:
            while (data := self._connections[0].recv_bytes()) != _STOP:
                yield np.frombuffer(data, np.int32)
        except (EOFError, OSError):
            self._lose("the first process was lost")
        self._is_closed = True

    def close(self) -> None:
        self._is_closed = True
        self._send(_STOP)

    def _send(self, data: bytes) -> None:
        with self._sending:
            for connection in self._connections:
                with contextlib.suppress(OSError):  # Whoever reads from it finds that it is lost.
                    connection.send_bytes(data)

    def _from_first(self, value: int) -> int:
        """The first process's value. Its place in `gather` varies, since JAX orders TPUs by their wiring."""
        return max(self.gather(value if self.is_first else 0))

    def _connect(self, host: str) -> list[Connection]:
        """Connects the processes to the first. The port and a secret go through JAX, so no other can connect."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host if host in _LOOPBACK else "", 0), family=family) as listener:
            listener.settimeout(_JOIN_SECONDS)
            port = self._from_first(listener.getsockname()[1])
            secret = self._from_first(secrets.randbits(64)).to_bytes(8)
            sockets = []
            if not self.is_first:
                sockets.append(socket.create_connection((host, port), _JOIN_SECONDS))
                sockets[0].sendall(secret)
            while self.is_first and len(sockets) < self.count - 1:
                caller = listener.accept()[0]
                caller.settimeout(SILENCE_SECONDS)
                with contextlib.suppress(OSError):
                    if secrets.compare_digest(caller.recv(len(secret)), secret):
                        sockets.append(caller)
        for each in sockets:
            each.setblocking(True)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return [Connection(each.detach()) for each in sockets]

    def _send_heartbeats(self) -> None:
        while not self._is_closed:
            try:
                with self._sending:
                    self._connections[0].send_bytes(_BEAT)
            except OSError:
                time.sleep(1)  # An orderly stop may be waiting to be read.
                self._lose("the first process was lost")
            time.sleep(1)

    def _watch_heartbeats(self) -> None:
        heard = dict.fromkeys(self._connections, time.monotonic())
        with contextlib.suppress(EOFError, OSError):
            while time.monotonic() < min(heard.values()) + SILENCE_SECONDS:
                for connection in wait(self._connections, 1):
                    assert isinstance(connection, Connection)
                    heard[connection] = time.monotonic()
                    self.is_asked_to_stop |= connection.recv_bytes() == _STOP
        self._lose("a peer process was lost")

    def _lose(self, reason: str) -> None:
        if not self._is_closed:
            logger.error("error: %s, so this one stops too", reason)
            self.on_loss(reason)
            if self.is_first:
                time.sleep(_EXIT_DELAY_SECONDS)
            os._exit(1)  # A thread may be stuck in a collective, and JAX's own shutdown waits for the lost process.


def find_peers(options: Options, cluster: Cluster | None = None) -> Peers:
    """Finds the devices, and joins the cluster if there is one. Call it before anything else uses a device."""
    # Handing each step to another thread costs a small model a tenth of its time. This holds for the process.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return ClusterPeers(cluster, options) if cluster else Peers(find_devices(options.device, options.tensor_parallel))


def _join(cluster: Cluster, options: Options) -> list[jax.Device]:
    per_process, rest = divmod(options.tensor_parallel, cluster.processes)
    if rest:
        raise InputError(
            f"--tensor-parallel counts the devices of all processes, so it must be a multiple of {cluster.processes}"
        )
    ask_for_devices(options.device, per_process)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    # Collectives meet by their program's fingerprint, which would take in each process's own call stack and paths.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    logger.info("Waiting for all %d processes at %s", cluster.processes, cluster.coordinator)
    jax.distributed.initialize(
        cluster.coordinator,
        cluster.processes,
        cluster.process_id,
        cluster_detection_method="deactivate",
        initialization_timeout=_JOIN_SECONDS,
        heartbeat_timeout_seconds=4 * SILENCE_SECONDS,
        shutdown_timeout_seconds=SILENCE_SECONDS,  # Or one that fails to start would hold up the others for minutes.
        coordinator_bind_address=cluster.coordinator if cluster.host in _LOOPBACK else None,
    )
    everyone = jax.devices(find_devices(options.device, per_process)[0].client)
    return [
        device
        for process in range(cluster.processes)
        for device in [one for one in everyone if one.process_index == process][:per_process]
    ]

"""Runs the HTTP server: listen at once, answer 503 while the model loads, and drain on a signal."""

import contextlib
import gc
import ipaddress
import logging
import os
import signal
import socket
import textwrap
import threading
import time
from collections.abc import Callable

import fastapi
import uvicorn

from hlo.formats.inputs import listing
from hloserve.model import machine
from hloserve.model.errors import InputError
from server import logs
from server.api.app import create_app
from server.api.connections import PATIENCE_SECONDS, TimedProtocol
from server.api.service import STOPPING, Service
from server.engine.request import UnavailableError
from server.engine.runners.peers import ClusterPeers, find_peers
from server.engine.startup.start import start_runner
from server.launch.load import load
from server.launch.settings import Settings

logger = logging.getLogger("hloserve")

KEEP_ALIVE_SECONDS = 90  # Longer than clients and proxies keep a connection, or one may close as it is reused.
_FAREWELL_SECONDS = 2  # After the drain, for the last replies and error events to be sent.
_POLL_SECONDS = 0.5  # A signal that lands on another thread would never end a longer wait.


def serve(settings: Settings) -> None:
    logs.configure(settings.log_level, settings.log_format)
    if settings.cluster and settings.cluster.process_id:
        return _follow(settings)
    listener = listen(settings)
    service, peers = Service(infer_timeout=settings.infer_timeout), None
    http = http_server(service, settings)
    # The main thread does the loading, so that a signal can interrupt it.
    thread = threading.Thread(target=http.run, args=([listener],), name="hloserve-http", daemon=True)
    thread.start()

    def drain(*_: object) -> None:
        service.is_draining = True
        _on_signal(lambda number, _: os._exit(128 + number))
        if not service.is_loaded:
            raise KeyboardInterrupt

    try:
        with contextlib.suppress(KeyboardInterrupt):
            _on_signal(drain)
            load(service, settings, peers := find_peers(settings.options, settings.cluster))
            gc.freeze()  # A full collection over JAX's objects would stall every request for tens of milliseconds.
            machine.keep_returning_freed_memory()
            announce(service)
            announce_address(settings.host, listener.getsockname()[1])
            while thread.is_alive() and not service.is_draining and not peers.is_asked_to_stop:
                thread.join(_POLL_SECONDS)
        logger.info("Stopping once the requests in flight are done.")
        finish_requests(service, settings.drain_timeout)
    finally:
        http.should_exit = True
        while thread.is_alive():
            thread.join(_POLL_SECONDS)
        is_idle = service.close()
        if peers:
            peers.close()
        if not is_idle:
            logging.shutdown()
            os._exit(0)  # XLA cannot be interrupted, and a module may loop without end.


def application(service: Service, settings: Settings) -> fastapi.FastAPI:
    return create_app(
        service, settings.api_keys, settings.allowed_origins, share_cache_across_users=settings.share_cache_across_users
    )


def http_server(service: Service, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        application(service, settings),
        http=TimedProtocol,
        log_config=None,
        log_level="warning",
        lifespan="on",  # It starts and flushes the export of traces.
        ws="none",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FAREWELL_SECONDS,
    )
    return uvicorn.Server(config)


def finish_requests(service: Service, seconds: float) -> None:
    """Waits so long for the requests in flight, then fails them. New ones and readiness checks get a 503."""
    service.is_draining, deadline = True, time.monotonic() + seconds
    while service.requests_in_flight and time.monotonic() < deadline:
        time.sleep(0.02)
    for loop in service.loops if service.requests_in_flight else ():
        loop.abandon(STOPPING, UnavailableError)


def _on_signal(handler: Callable[..., None]) -> None:
    for stop in (signal.SIGTERM, signal.SIGINT):  # A shell starts its background jobs with SIGINT ignored.
        signal.signal(stop, handler)


def _follow(settings: Settings) -> None:
    from hlo.verify.source import open_source

    peers = find_peers(settings.options, settings.cluster)
    assert isinstance(peers, ClusterPeers)
    source, options = settings.sources[0], settings.options
    checkpoint = open_source(source, settings.weights, settings.tokenizer, options.revision, options.max_context)
    runner = start_runner(checkpoint, options, peers)
    logger.info("Ready to follow the first process")
    for message in peers.messages():
        runner.execute(message)


def listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Accepted connections inherit it.
    # The kernel buffers megabytes for a client that has stopped reading, so it notices long before the server could.
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(PATIENCE_SECONDS * 1000))
    if not settings.api_keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning("Listening on %s without --api-key: anyone who can reach this port can use the model.", host)
    return listener


def announce(service: Service) -> None:
    for engine in service.engines:
        facts, limits = engine.facts, engine.limits
        logger.info("%s: %s on %s, %s", engine.name, facts.dtype, facts.device, facts.kernels)
        logger.info(
            "Batches of up to %d, a context of %d tokens, %s", limits.max_batch, limits.max_context, facts.memory
        )
        if defaults := engine.defaults.given():
            logger.info("Its defaults are %s", ", ".join(f"{name} {value}" for name, value in defaults.items()))
        if facts.draft:
            logger.info("Its draft model is %s", facts.draft)
    for name, encoder in service.encoders.items():
        logger.info("%s: %s on %s, %s", name, encoder.format, service.device, encoder.kernels)
        logger.info("It can %s texts of up to %d tokens", encoder.pipeline.task, encoder.max_length)
    if not service.engine:
        logger.info(
            "/generate is off: %s", textwrap.shorten(service.no_engine, 300, placeholder=" ... (/info has the rest)")
        )
    for name, model in service.models.items():
        logger.info(
            "/v2/models/%s on %s takes %s",
            name,
            service.device,
            listing([each for each in model.inputs if not each.default]),
        )
    for name, reason in service.refused.items():
        logger.warning("/v2/models/%s cannot run: %s", name, reason)


def announce_address(host: str, port: int) -> None:
    logger.info("Ready on http://%s:%d", f"[{host}]" if ":" in host else host, port)

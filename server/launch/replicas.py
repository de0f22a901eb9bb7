"""The same application as several replicas under Ray Serve."""

import asyncio
import contextlib
import gc
import logging
import os
import re
import signal
import socket
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hloserve.model import machine
from hloserve.model.errors import InputError
from server import logs
from server.api.service import Service
from server.engine.options import DEFAULT_BATCH
from server.engine.runners.peers import find_peers
from server.launch.http import announce, announce_address, application, finish_requests, listen
from server.launch.load import load, open_served_checkpoints
from server.launch.settings import Settings
from server.launch.sources import open_sources

logger = logging.getLogger("hloserve")

_NAME = "hloserve"
_HEALTH_SECONDS = 2
_REACH_SECONDS = 10


class Replica:
    def __init__(self, settings: Settings, replicas: int, folder: Path) -> None:
        if folder.is_dir():  # So that the operator's relative paths mean the same here.
            os.chdir(folder)
        logs.configure(settings.log_level, settings.log_format)
        self._service = Service(is_one_of_many=replicas > 1, infer_timeout=settings.infer_timeout)
        self._settings = settings
        load(self._service, settings, find_peers(settings.options))
        gc.freeze()
        machine.keep_returning_freed_memory()
        announce(self._service)

    def __serve_build_asgi_app__(self) -> Any:
        return application(self._service, self._settings)

    async def drain(self) -> None:
        await asyncio.to_thread(finish_requests, self._service, self._settings.drain_timeout)

    def check_health(self) -> None:
        """Ray's health check. It replaces a replica for which this raises."""
        if self._service.fault:
            raise RuntimeError(self._service.fault)


def serve_replicas(settings: Settings, replicas: int) -> None:
    """Serves replicas on the cluster that RAY_ADDRESS names, or else on one of its own on this machine."""
    logs.configure(settings.log_level, settings.log_format)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if is_own := "RAY_ADDRESS" not in os.environ:
        open_served_checkpoints(open_sources(settings).checkpoints, settings)  # Ray would bury the reason.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this keeps Ray's own ports on loopback.
    else:
        _reach(os.environ["RAY_ADDRESS"])
    import ray  # It reads those as it is imported.
    from ray import serve
    from ray.exceptions import RayError
    from ray.serve.exceptions import RayServeException

    local: dict[str, Any] = {"address": "local", "include_dashboard": False}
    try:
        ray.init(**local if is_own else {}, logging_level=logging.WARNING)
    except ConnectionError as error:
        raise InputError(f"the Ray cluster at RAY_ADDRESS cannot be reached: {error}") from error
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, signal.default_int_handler)
    is_shared = not is_own and bool(serve.status().proxies)  # Serve has one address for all its applications.
    handle = None
    try:
        if not is_shared:
            with listen(settings) as probe:
                port = probe.getsockname()[1]
            serve.start(http_options={"host": settings.host, "port": port}, logging_config={"log_level": "WARNING"})
        handle = _deploy(settings, replicas, is_own)
        if is_shared:
            logger.info("Ready at the address on which the cluster's Ray Serve already listens, not --host and --port")
        else:
            announce_address(settings.host, port)
        while True:
            time.sleep(0.5)
    except KeyboardInterrupt:
        logger.info("Stopping once the requests in flight are done.")
        # Ray's own drain would cut streams off without a word. It takes over if a replica does not answer.
        with contextlib.suppress(TimeoutError, RayError, RayServeException):
            if handle:
                handle.broadcast("drain").results(timeout_s=settings.drain_timeout + _REACH_SECONDS)
    finally:
        if _NAME in serve.status().applications:
            serve.delete(_NAME)
        if not is_shared and not serve.status().applications:
            serve.shutdown()
        ray.shutdown()


def _reach(address: str) -> None:
    """Checks that the cluster answers. Ray itself would go on trying for many minutes."""
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        if place.port:
            socket.create_connection((place.hostname, place.port), _REACH_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(f"the Ray cluster at RAY_ADDRESS cannot be reached: {error}") from error


def _deploy(settings: Settings, replicas: int, is_own: bool) -> Any:
    import ray
    from ray import serve

    options, resources = settings.options, ray.cluster_resources()
    kind = (
        {"cuda": "GPU", "tpu": "TPU", "cpu": None}[options.device]
        if options.device
        else next((each for each in ("GPU", "TPU") if each in resources), None)
    )
    threads = options.threads or max(
        1, (machine.usable_threads() if is_own else int(resources.get("CPU", 1))) // replicas
    )
    # On a cluster, cores are reserved, which spreads the replicas. On one machine they may have to share.
    needs = {"CPU": 0 if is_own else threads} | ({kind: options.tensor_parallel} if kind else {})
    for name, each in needs.items():
        if is_own and each * replicas > resources.get(name, 0):
            raise InputError(
                f"{replicas} replicas need {each * replicas} {name}s, and there are {resources.get(name, 0):g}"
            )
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Replica",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": needs.pop("CPU"), "num_gpus": needs.pop("GPU", 0), "resources": needs},
        # More than a replica holds, so that it answers 429 itself and Ray queues nothing.
        max_ongoing_requests=(len(settings.sources) + 1) * ((options.max_batch or DEFAULT_BATCH) + options.max_queue)
        + 1,
        health_check_period_s=_HEALTH_SECONDS,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        max_constructor_retry_count=1 if is_own else 3,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    try:
        return serve.run(
            deployment.bind(replace(settings, options=replace(options, threads=threads)), replicas, Path.cwd()),
            name=_NAME,
        )
    except RuntimeError as error:
        statuses = serve.status().applications[_NAME].deployments.values()
        reasons = re.findall(r"\w+Error: (.+)", "\n".join(each.message for each in statuses))
        raise InputError(f"a replica did not start: {reasons[-1] if reasons else error}") from error

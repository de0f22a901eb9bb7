import contextlib
import threading

import httpx
import pytest

from server import Engine
from server.api.service import Service
from server.launch.http import http_server, listen
from server.launch.settings import Settings
from tests import models
from tests.server.scripted import Scripted, build_tokenizer


@contextlib.contextmanager
def _serving(engine, api_key=None, **options):
    service = engine if isinstance(engine, Service) else Service(is_loaded=bool(engine), engine=engine)
    settings = Settings(sources=(), port=0, api_key=api_key, **options)
    listener, server = listen(settings), http_server(service, settings)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=120) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="session")
def serving():
    """Puts an engine, or a whole service, behind a real socket."""
    return _serving


@pytest.fixture(scope="module")
def tiny_http(tiny_engine):
    with _serving(tiny_engine) as client:
        yield client


@pytest.fixture(scope="module")
def smollm_http(smollm):
    with _serving(smollm) as client:
        yield client


@pytest.fixture(scope="session")
def serving_tokenizer(tmp_path_factory):
    """Serves a tiny model that has this tokenizer, and gives what `Scripted` takes."""

    @contextlib.contextmanager
    def serve(tokenizer, **config):
        folder = models.save_tiny(tmp_path_factory.mktemp("scripted"), vocab_size=len(tokenizer), **config).folder
        tokenizer.save_pretrained(folder)
        with Engine(folder, max_batch=2, speculate=False) as engine:
            service = Service(is_loaded=True, engine=engine)
            with _serving(service) as http:
                yield engine, http, service

    return serve


@pytest.fixture(scope="session")
def scriptable(serving_tokenizer):
    with serving_tokenizer(build_tokenizer(), max_position_embeddings=2048) as served:
        yield served


@pytest.fixture
def scripted(scriptable, monkeypatch):
    return Scripted(*scriptable, monkeypatch)

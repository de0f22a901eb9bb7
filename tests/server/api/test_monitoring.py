"""Request ids, the log, metrics with their dashboard and alerts, and traces."""

import http.server
import json
import logging
import re
import threading
from pathlib import Path

import httpx
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from hloserve.model.sampling import Sampler
from server import logs
from server.engine.metrics import EncoderMetrics
from tests.commands import server_process

DEPLOY = Path(__file__).parents[3] / "deploy"
BODY = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True}


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def value(client, name, **labels):
    return sum(each.value for each in samples(client) if (each.name, each.labels) == (f"hloserve_{name}", labels))


def test_every_reply_has_an_id(tiny_http):
    def id_of(path, given=None):
        return tiny_http.get(path, headers={"X-Request-Id": given} if given else {}).headers["X-Request-Id"]

    assert id_of("/info", "mine-1") == id_of("/absent", "mine-1") == "mine-1"
    made = [id_of("/info"), id_of("/info"), id_of("/info", "a b status=200"), id_of("/info", "x" * 200)]
    assert len({each for each in made if re.fullmatch("[0-9a-f]{32}", each)}) == 4


def test_each_line_about_a_request_has_its_id(tiny_http, monkeypatch, capfd):
    for logger in (logging.getLogger(), logging.getLogger("hloserve")):
        for name in ("handlers", "propagate", "level"):
            monkeypatch.setattr(logger, name, [] if name == "handlers" else getattr(logger, name))
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    monkeypatch.setattr("server.api.body._logged_fields", set())  # Other tests may have filled it.
    logs.configure("info", "text")
    monkeypatch.setattr(Sampler, "choose", lambda *_: 1 / 0)
    for id, body in [("engine", BODY), ("route", BODY | {"never_seen_before": 1})]:
        reply = tiny_http.post("/v1/completions", json=body, headers={"X-Request-Id": id})
        assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
        monkeypatch.setattr("server.api.openai.completions.encode", None)
    tiny_http.get("/health")
    logging.getLogger().handlers[0].flush()
    lines = re.findall(
        r"^(A request failed|Ignoring|POST|GET).* request_id=(\w+)$", capfd.readouterr().err, re.MULTILINE
    )
    assert sorted(lines) == [
        ("A request failed", "engine"),
        ("A request failed", "route"),
        ("Ignoring", "route"),
        ("POST", "engine"),
        ("POST", "route"),
    ]


def test_statuses_queue_time_and_step_size_are_counted_by_model(tiny_engine, tiny_http):
    model = tiny_engine.name

    def counts():
        return [
            value(tiny_http, "http_requests_total", model=model, route="/v1/completions", status="200"),
            value(tiny_http, "http_requests_total", model=model, route="/v1/models/{name}", status="404"),
            value(tiny_http, "http_requests_total", model="", route="other", status="404"),
            *(
                value(tiny_http, name, model=model)
                for name in ("queue_seconds_count", "step_tokens_sum", "step_requests_sum")
            ),
        ]

    before = counts()
    tiny_http.post("/v1/completions", json=BODY | {"max_tokens": 2, "model": "chosen by the client"})
    tiny_http.get("/v1/models/absent")
    tiny_http.get("/absent")
    assert [now - earlier for now, earlier in zip(counts(), before, strict=True)] == [1, 1, 1, 1, 3 + 1, 2]


def test_token_counters_move_while_a_request_runs(tiny_http, monkeypatch):
    names, seen = ("prompt_tokens_total", "generated_tokens_total"), []
    before = [value(tiny_http, name) for name in names]

    def choose(*_):
        seen.append([value(tiny_http, name) - earlier for name, earlier in zip(names, before, strict=True)])
        return 50 + len(seen)

    monkeypatch.setattr(Sampler, "choose", choose)
    tiny_http.post("/v1/completions", json=BODY)
    assert seen == [[3, 0], [3, 1], [3, 2], [3, 3]]


def test_the_dashboard_and_the_alerts_use_real_metrics_and_labels(scripted):
    scripted.service.metrics.recorder("module")
    scripted.http.post("/v1/completions", json=BODY)
    scripted.http.post("/v1/completions", json=BODY)  # By now the first has been counted.
    encoders = [
        sample for family in EncoderMetrics("encoder", lambda: 0).registry.collect() for sample in family.samples
    ]
    labels = {each.name: {"instance", "job", *each.labels} for each in samples(scripted.http) + encoders}
    panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
    rules = yaml.safe_load((DEPLOY / "prometheus-alerts.yaml").read_text())["groups"][0]["rules"]
    queries = [each["expr"] for each in (*rules, *(target for panel in panels for target in panel["targets"]))]
    assert len(queries) > 20
    for query in queries:
        names = re.findall(r"(?:hloserve|process)_\w+", query)
        assert set(names) <= labels.keys(), query
        used = re.findall(r'(\w+)[=!]~?"', query) + re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert all(labels[name].issuperset(used) for name in names), query


@pytest.fixture
def collector():
    """Takes traces over OTLP, and has their spans."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            traces = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            server.spans += [
                span for each in traces.resource_spans for scope in each.scope_spans for span in scope.spans
            ]
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_server_logs_json_and_exports_traces(tiny, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}")
    monkeypatch.setenv("HLOSERVE_API_KEY", "s3cret\n")
    trace_id = "ab" * 16
    headers = {"Authorization": "Bearer s3cret", "X-Request-Id": "mine", "traceparent": f"00-{trace_id}-{'cd' * 8}-01"}
    with server_process(tiny.folder, "--log-format", "json", "--log-level", "debug", "--drain-timeout", 5) as server:
        with httpx.Client(base_url=server.await_line(r'Ready on (http://[^"]+)')[1]) as client:
            client.post("/v1/completions", json=BODY, headers=headers)
            client.get("/health")
        server.process.terminate()
        server.process.wait(60)
        lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    asked, health = (line for line in lines if "path" in line)
    assert (asked["request_id"], asked["status"], asked["generated_tokens"], health["level"]) == (
        "mine",
        200,
        4,
        "debug",
    )

    assert "s3cret" not in f"{lines} {collector.spans}"
    spans = {span.name: span for span in collector.spans}
    request = spans.pop("POST /v1/completions")
    attributes = {each.key: each.value.string_value or each.value.int_value for each in request.attributes}
    assert (attributes["hloserve.request_id"], attributes["gen_ai.usage.output_tokens"]) == ("mine", 4)
    assert {name: (span.trace_id.hex(), span.parent_span_id) for name, span in spans.items()} == dict.fromkeys(
        ["queue", "prefill", "decode"], (trace_id, request.span_id)
    )

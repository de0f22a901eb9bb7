"""Agent frameworks and benchmarking tools at their defaults. `make test-clients` installs them and runs these."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests import encoders, models
from tests.commands import server_process

pytestmark = pytest.mark.slow

CLIENTS = Path(__file__).parents[1] / "clients"
RUN_AGENT = CLIENTS / "run_agent.py"
NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


@pytest.fixture
def run(tmp_path):
    if not (folder := os.environ.get("CLIENTS_VENV")):
        pytest.skip("needs CLIENTS_VENV, as `make test-clients` sets it")

    def run(program, *arguments, **variables):
        command = [Path(folder).resolve() / "bin" / program, *map(str, arguments)]
        environment = os.environ | NO_TELEMETRY | variables
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=600)
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
        return result.stdout

    return run


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("streaming", [[], ["stream"]], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("framework", "protocol"),
    [
        ("openai-agents", "responses"),
        ("openai-agents", "chat"),
        ("pydantic-ai", "responses"),
        ("pydantic-ai", "chat"),
        ("pydantic-ai", "messages"),
    ],
)
def test_an_agent_uses_its_tool_and_runs_to_its_end(scripted, run, framework, protocol, streaming):
    thinks = framework == "pydantic-ai" and protocol != "messages"  # The others turn thinking off by default.
    thought = "<think>\nI will look.\n</think>\n\n" if thinks else ""
    answer = call("final_result", is_sunny=True) if framework == "pydantic-ai" else '{"is_sunny": true}'
    scripted.will_write(f"{thought}{call('get_weather', city='Paris')}\n{call('get_weather', city='Rome')}", answer)
    result = json.loads(run("python", RUN_AGENT, framework, protocol, scripted.url, *streaming).splitlines()[-1])
    assert (sorted(result["cities"]), result["answer"]) == (["Paris", "Rome"], {"is_sunny": True})
    assert (scripted.prompts[-1].count("tool\nSunny"), scripted.refused) == (2, [])


def test_langchains_hugging_face_endpoint(smollm_http, run):
    endpoint = f"HuggingFaceEndpoint(endpoint_url='{smollm_http.base_url}', max_new_tokens=5)"
    script = f"from langchain_huggingface import *; print({endpoint}.invoke('The capital of France is'))"
    assert "Paris" in run("python", "-c", script)


def test_the_manuals_retrieval_example_runs_against_one_server(run):
    page = (Path(__file__).parents[3] / "docs" / "embeddings.md").read_text()
    sources, script = (
        re.search(r"hloserve serve (.*)", page)[1].split(),
        re.search(r"```python\n(.*?)```", page, re.S)[1],
    )
    with server_process(*sources) as server, server.client() as http:
        output = run("python", "-c", script.replace("http://127.0.0.1:8000", str(http.base_url)))
    retrieved, answer = output.split("\n", 1)
    assert (retrieved, "Marta" in answer) == ("The spare key to the office is kept by Marta.", True)


def test_models_that_sentence_transformers_saves_give_its_vectors(run, serving, tmp_path):
    encoder = encoders.save_encoder(tmp_path / "encoder").folder
    run("python", CLIENTS / "save_sentence_transformers.py", encoder, tmp_path / "out", json.dumps(encoders.SCRIPTS))
    folders = sorted((tmp_path / "out").iterdir())
    assert len(folders) == 3
    with encoders.loaded(*folders) as service, serving(service) as http:
        for folder in folders:
            for name, expected in np.load(folder / "expected.npz").items():
                body = {"model": folder.name, "inputs": encoders.SCRIPTS, "truncate": True}
                vectors = http.post("/embed", json=body | {"prompt_name": None if name == "default" else name}).json()
                np.testing.assert_allclose(vectors, expected, atol=1e-4, err_msg=f"{folder.name}, {name}")


def test_guidellm(smollm_http, run, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={smollm_http.base_url}",
        "--profile": "kind=synchronous",
        "--constraint": "kind=max_requests,count=3",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--output": "kind=json,path=report.json",
    }
    run("guidellm", "run", *(word for pair in options.items() for word in pair))
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert ([each["output_tokens"] for each in requests["successful"]], requests["errored"]) == ([8] * 3, [])


def test_lm_eval_scores_choices(smollm_http, run, tmp_path):
    facts = [("The capital of France is", ["Paris", "a spoon"], 0), ("Cats like to drink", ["gravel", "milk"], 1)]
    rows = [json.dumps({"text": text, "choices": choices, "label": label}) for text, choices, label in facts]
    (tmp_path / "facts.jsonl").write_text("\n".join(rows))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    }
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    model = f"model={models.SMOLLM},base_url={smollm_http.base_url}/v1/completions"
    options = ["--model", "local-completions", "--model_args", model, "--include_path", ".", "--tasks", "facts"]
    run("lm_eval", *options, "--output_path", "out", HF_DATASETS_OFFLINE="1", HF_DATASETS_CACHE=str(tmp_path / "cache"))
    assert json.loads(next(tmp_path.glob("out/**/results*.json")).read_text())["results"]["facts"]["acc,none"] == 1

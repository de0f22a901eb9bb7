"""Schemathesis over every route of a server that has every kind of model. `make test-schemathesis` runs it."""

import json
import os
import subprocess
import sys
import urllib.request

import pytest

from benchmarks.mixed_server import mixed_server
from server.api.app import ROUTES

# A schema cannot say all that a request must satisfy, such as that its text fits the model. And unknown fields are
# ignored on purpose, so data that breaks the schema need not be refused.
CONFIG = """
[checks]
positive_data_acceptance.enabled = false
negative_data_rejection.enabled = false

[[operations]]
include-path-regex = "^/v2/models/"
parameters = { "path.name" = "double", "path.version" = "1" }

[[operations]]
include-path-regex = "^/v1/models/"
parameters = { "path.name" = "first" }
"""


@pytest.mark.slow
def test_every_route_answers_as_its_schema_says(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with mixed_server("--max-context", 256) as server:
        url = f"http://127.0.0.1:{server.port}/openapi.json"
        with urllib.request.urlopen(url) as reply:
            assert json.load(reply)["paths"].keys() == {route.path_format for route in ROUTES}
        options = ["--max-examples", os.environ.get("EXAMPLES", "100"), "--seed", "0", "--suppress-health-check", "all"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", url, "--continue-on-failure", *options]
        assert subprocess.run(command, cwd=tmp_path).returncode == 0

"""A model's configuration, through Triton's own client and against its protocol buffer."""

import pytest
import tritonclient.http as triton
from google.protobuf import json_format
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException

from tests.server.api.test_inference import start  # noqa: F401 (a fixture)

MODULE = """func.func @main(%x: tensor<?x3xf32>) -> tensor<?x3xi64> {
%y = stablehlo.convert %x : (tensor<?x3xf32>) -> tensor<?x3xi64>
return %y : tensor<?x3xi64>
}"""


def test_the_configuration_is_tritons(start, tmp_path):  # noqa: F811
    (tmp_path / "m.mlir").write_text(MODULE)
    with start(tmp_path / "m.mlir", tuning=None) as http:
        client = triton.InferenceServerClient(f"127.0.0.1:{http.base_url.port}")
        config = json_format.ParseDict(client.get_model_config("m"), model_config_pb2.ModelConfig())
        assert client.get_model_config("m", "1") == client.get_model_config("m")
        with pytest.raises(InferenceServerException, match="no such model"):
            client.get_model_config("m", "2")
    assert [(each.name, each.data_type, each.dims) for each in (*config.input, *config.output)] == [
        ("input_0", model_config_pb2.TYPE_FP32, [-1, 3]),
        ("output_0", model_config_pb2.TYPE_INT64, [-1, 3]),
    ]

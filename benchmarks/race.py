"""Tuned modules over /v2, against ONNX Runtime and OpenVINO called directly, on the same cores and in alternation.

Each EXPORT is a bundle with EXPORT.onnx and EXPORT.io.npz beside it: the same model as ONNX, and inputs with PyTorch's
output. It needs onnx, onnxruntime and openvino.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Literal

import jax
import numpy as np
import onnx
import onnxruntime
import openvino
import typer
from onnxruntime.quantization import QuantType, quantize_dynamic

from benchmarks import servers
from benchmarks.modules import bare_caller, seconds
from benchmarks.peaks import arithmetic_of, build_peaks, measure_peaks
from hlo.formats.sources import open_program
from hlo.inspect.summary import summarise
from hlo.ir.error import relative_error
from hloserve.model.machine import usable_threads

Runner = Callable[[], np.ndarray]

_TURN = 0.3  # Seconds of calls, and at least two.
_REST = 0.1  # Before each turn, for the threads of the last one to stop spinning.


def onnx_runtime(file: Path, inputs: list[np.ndarray]) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_threads()
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    feed = {slot.name: array for slot, array in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def onnx_runtime_int8(file: Path, inputs: list[np.ndarray]) -> Runner:
    model = onnx.load(file)
    del model.graph.value_info[:]  # The quantiser transposes some weights, and then trips over their recorded shapes.
    with tempfile.TemporaryDirectory() as folder:
        has_convolutions = any(node.op_type == "Conv" for node in model.graph.node)
        has_products = any(node.op_type in ("MatMul", "Gemm") for node in model.graph.node)
        # Its integer convolution is slower than its float one, so it is used only where there is nothing else.
        kinds = ["MatMul", "Gemm", "Gather"] if has_convolutions and has_products else None
        quantize_dynamic(model, Path(folder) / "int8.onnx", kinds, weight_type=QuantType.QInt8)
        return onnx_runtime(Path(folder) / "int8.onnx", inputs)


def open_vino(file: Path, inputs: list[np.ndarray], **precision: str) -> Runner:
    """By default it computes in bfloat16 on a processor that has such products."""
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": usable_threads(), **precision}
    request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


PEERS: dict[str | None, dict[str, Callable[[Path, list[np.ndarray]], Runner]]] = {
    None: {"ONNX Runtime": onnx_runtime, "OpenVINO, float32": partial(open_vino, INFERENCE_PRECISION_HINT="f32")},
    "bf16": {"OpenVINO": open_vino},
    "q8_0": {"ONNX Runtime, int8": onnx_runtime_int8, "OpenVINO": open_vino},
}


def take_turn(runner: Runner) -> float:
    time.sleep(_REST)
    runner()
    times, end = [seconds(runner)], time.perf_counter() + _TURN
    while len(times) < 2 or time.perf_counter() < end:
        times.append(seconds(runner))
    return median(times)


def race(export: Path, quant: str | None, rounds: int, peaks: Path) -> None:
    arrays = dict(np.load(f"{export}.io.npz"))
    expected, file = arrays.pop("output_0"), Path(f"{export}.onnx")
    flops = summarise(open_program(export), jax.devices("cpu")[0]).functions[0].flops or 0

    def measure_peak() -> float:
        time.sleep(_REST)
        return measure_peaks(peaks, usable_threads())[arithmetic_of(quant or "float32")]

    with servers.hloserve(export, "--device", "cpu", *(["--quant", quant] if quant else [])) as server:
        call = bare_caller(server.port, export.name, arrays)
        runners = [lambda: np.frombuffer(call(), np.float32).reshape(expected.shape)]
        runners += [peer(file, list(arrays.values())) for peer in PEERS[quant].values()]
        errors = [relative_error(runner(), expected, average=True) for runner in runners]
        samples = [(*map(take_turn, runners), measure_peak()) for _ in range(rounds)]
    *times, peak = map(median, zip(*samples, strict=True))
    cells = [f"{1e3 * each:.1f} ({flops / 2 / each / peak:.0%})" for each in times]
    ratio, shown = min(times[1:]) / times[0], " / ".join(f"{each:.1e}" for each in errors)
    print(f"| {export.name} | {' | '.join(cells)} | {ratio:.2f} | {shown} | {peak / 1e9:.0f} |", flush=True)


def main(
    exports: Annotated[list[Path], typer.Argument(metavar="EXPORT...")],
    quant: Annotated[Literal["bf16", "q8_0"] | None, typer.Option(help="As for `hloserve serve`.")] = None,
    rounds: int = 9,
) -> None:
    print(f"ONNX Runtime {onnxruntime.__version__}, OpenVINO {openvino.__version__}")
    names = ["hloserve", *PEERS[quant]]
    print(f"| Model | {' | '.join(names)} | Speed | RMS error from PyTorch | Peak, G/s |\n{'|---' * (len(names) + 4)}|")
    with tempfile.TemporaryDirectory() as folder:
        peaks = build_peaks(Path(folder))
        for export in exports:
            race(export, quant, rounds, peaks)


if __name__ == "__main__":
    typer.run(main)

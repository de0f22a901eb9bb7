"""Fuzzes the readers with atheris: python -m tests.fuzz TARGET [libFuzzer's flags, such as -max_total_time=120]

A finding is anything but a result or an InputError: another exception, a crash, a hang, or an opened file outside
the model's folder.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import atheris
import jax
import numpy as np

with atheris.instrument_imports(include=["hlo"]):
    from hlo.formats.sources import open_program
    from hlo.inspect.coreml_metadata import summarise_metadata
    from hlo.inspect.summary import summarise
    from hlo.verify.weights import own_tokenizer

from hloserve.model.errors import InputError

BUNDLE = Path(__file__).parent / "hlo/stored/version_1"
TARGETS = {
    "mil": "model.mil",
    "blob": "weights/weight.bin",
    "metadata": "metadata.json",
    "manifest": "bundle.json",
    "meta": "functions/decode.meta",
    "array": "data/final_norm",
    "bytecode": "functions/decode.bytecode",
}
METADATA = """[{"inputSchema": [{"name": "x", "dataType": "Float16", "shape": "[1, 8]"}], "outputSchema": [],
"stateSchema": [], "functions": [], "mlProgramOperationTypeHistogram": {"Ios18.linear": 3}}]"""


def write_small_program(folder):
    from tests.hlo.coreml.programs import FLEXIBLE, build, mb, narrow, types, write_program

    def body(mask, ids, state):
        table = mb.constexpr_blockwise_shift_scale(data=narrow(np.eye(4), "int4"), scale=np.ones((4, 1), np.float16))
        weight = mb.constexpr_lut_to_dense(indices=narrow(np.eye(4), "uint2"), lut=np.ones((1, 1, 4, 1), np.float16))
        x = mb.linear(x=mb.gather(x=table, indices=ids), weight=weight)
        end = mb.concat(values=[mb.shape(x=ids), [4]], axis=0)
        whole = mb.slice_update(x=mb.read_state(input=state), update=x, begin=[0, 0, 0], end=end)
        return mb.add(x=mb.coreml_update_state(state=state, value=whole), y=mb.reduce_mean(x=mask))

    inputs = {"mask": mb.TensorSpec((1, 1, 1, 1), types.fp16), "input_ids": mb.TensorSpec((1, 1), types.int32)}
    write_program(folder, {"main": build(body, **inputs, cache=mb.StateTensorSpec((1, 2, 4), types.fp16))}, FLEXIBLE)
    (folder / "metadata.json").write_text(METADATA)


def main():
    work, target = Path(tempfile.mkdtemp()), sys.argv[1]
    folder, corpus, opened = work / "model", work / "corpus", []
    if (BUNDLE / TARGETS[target]).exists():
        shutil.copytree(BUNDLE, folder)
    else:
        write_small_program(folder)
    corpus.mkdir()
    shutil.copy(file := folder / TARGETS[target], corpus)

    def read():
        if target == "metadata":
            return summarise_metadata(file, "cpu")
        program = open_program(folder)
        own_tokenizer(folder)
        return summarise(program, jax.devices()[0]) if target in ("mil", "bytecode") else program

    def try_one(data):
        file.write_bytes(data)
        opened.clear()
        with contextlib.suppress(InputError):
            read()
        libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "/proc/", "/sys/")
        assert not [path for path in opened if not path.startswith((f"{folder}/", *libraries))], opened

    read()
    sys.addaudithook(
        lambda event, given: (
            event == "open" and isinstance(given[0], str | Path) and opened.append(os.path.realpath(given[0]))
        )
    )
    atheris.Setup(
        [sys.argv[0], "-timeout=20", "-rss_limit_mb=4096", f"-artifact_prefix={work}/", *sys.argv[2:], str(corpus)],
        try_one,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()

"""The kernels' sources, rewritten so that every x86 set runs on a processor with AVX2, through x86_model.h."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
MODELLED_SETS = ("amx", "avx512_bf16", "avx512_vnni", "avx512", "avx_vnni")
_INCLUDE = f'#include "{Path(__file__).with_name("x86_model.h")}"'
_REWRITES = {
    # The compiler splits vectors that are too wide for its target.
    r"-m(avx512\w+|amx-\w+|avxvnni)": "-mavx2",
    r'__builtin_cpu_supports\("avx512\w+"\)|__builtin_cpu_is\("amd"\)': "true",
    r"= recent_features\(\)": "= {true, true, true}",
    r"#include <immintrin.h>": _INCLUDE,
    r"#ifdef __AVX512F__": "#ifdef SIXTEEN_LANES",
    r"constexpr int kLanes = 16;": r"#define SIXTEEN_LANES\n\g<0>",
    r"\b(?:_mm512_|_(?=tile_))(\w+)\(": r"model::\1(",
    r'asm(?: volatile)?\("(?:%\{vex%\} )?(vpdp\w+) %2, %1, %0" : "\+x"\((\w+)\) : "x"\((\w+)\), "x"\((\w+)\)\);': (
        r"\2 = model::\1(\2, \3, \4);"
    ),
    r'asm(?: volatile)?\("(\w+) %2, %1, %0" : "\+v"\((\w+)\) : "v"\((\w+)\), "[vm]"\((.+)\)\);': (
        r"\2 = model::\1(\2, \3, \4);"
    ),
    # These only steer the compiler, and would multiply the time that it takes.
    r'asm\("" : "\+v"\(\w+\)\);|_Pragma\("GCC unroll 16"\)': "",
}


def write_modelled_sources(folder):
    """Writes a project for CMake."""
    for path in [ROOT / "CMakeLists.txt", *(ROOT / "model/kernels/native").iterdir()]:
        text, copy = path.read_text(), folder / path.relative_to(ROOT)
        for pattern, replacement in _REWRITES.items():
            text = re.sub(pattern, replacement, text)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text)
    return folder

"""The table that `benchmarks.served_architectures` writes into the manual."""

import json

from benchmarks import served_architectures

EXPORTED = {
    "a": ["right", "1e-6"],
    "b": ["right", "1e-6"],
    "c": ["refused", "it is not causal: in PyTorch, ..."],
    "d": ["refused", "x | y"],
    "e": ["no model", "KeyError"],
}
SERVED = {"a": ("right", "2.0e-06"), "b": ("no step", "line 3")}
TABLE = """\
| Result | Count | Which |
|---|---|---|
| Exported, and served rightly with a cache | 1 | `a` |
| Wrong | 0 |  |
| Exported rightly, but with no step, so it runs whole | 1 | `b` |
| Refused: not causal | 1 | `c` |
| Refused: x \\| y | 1 | `d` |
| Not built: the command cannot make a small model | 1 | `e` |

That is 5 in all; the largest error of those that are right is 2.0e-06.
"""


def test_only_a_whole_run_replaces_the_table_and_nothing_else(tmp_path, monkeypatch):
    original, page = served_architectures.PAGE.read_text(), tmp_path / "page.md"
    page.write_text(original)
    (tmp_path / "verdicts.json").write_text(json.dumps(EXPORTED))
    monkeypatch.setattr(served_architectures, "PAGE", page)
    monkeypatch.setattr(served_architectures, "judge", lambda bundle: SERVED[bundle.name])

    served_architectures.main(tmp_path)
    monkeypatch.setattr(served_architectures, "MODEL_TYPES", list(EXPORTED))
    served_architectures.main(tmp_path, ["a"])
    assert page.read_text() == original

    served_architectures.main(tmp_path)
    start, end = original.index("<!-- architectures -->\n"), original.index("<!-- /architectures -->")
    assert page.read_text() == f"{original[:start]}<!-- architectures -->\n{TABLE}{original[end:]}"

"""Runs the commands of the README and the walkthrough as they stand, and looks for the output that the pages show."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import server_process

ROOT = Path(__file__).parents[1]
ADDRESS = "127.0.0.1:8000"
MEASURED = re.compile(r"\d\.\de[-+]\d\d")  # Errors differ from one processor to another.
FAULT = re.compile(r"^(MISMATCH|DIFFERENT)")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """Each command of the page, with the lines of output under it. A line of dots stands for some that are left out."""
    for block in blocks(page, "console"):
        for example in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *output = example.splitlines()
            yield command, [line for line in output if line != "..."]


def missing_lines(shown, output):
    output = MEASURED.sub("", output)
    return [line for line in shown if MEASURED.sub("", line) not in output]


def follow(page):
    address = None
    with contextlib.ExitStack() as stack:
        for command, shown in commands(page):
            words = shlex.split(command, comments=True)
            if words[:2] == ["hloserve", "serve"]:  # On a free port, which then stands for the page's.
                server = stack.enter_context(server_process(*words[2:]))
                address = server.await_line(r"Ready on http://([\d.:]+)")[1]
                output = server.log.read_text().replace(address, ADDRESS)
            else:
                assert address or ADDRESS not in command
                line = command.replace(ADDRESS, address or ADDRESS)
                done = subprocess.run(line, shell=True, capture_output=True, text=True)
                status = 1 if any(map(FAULT.match, shown)) else 0
                assert done.returncode == status, f"{command}\n{done.stdout}{done.stderr}"
                assert words[0] != "hloserve" or "Warning" not in done.stderr
                output = done.stdout + done.stderr
            assert not missing_lines(shown, output), f"{command}\n{output}"
    assert address


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


@pytest.mark.slow
def test_the_readme_works_as_written(empty_folder):
    follow("README.md")


@pytest.mark.slow
def test_the_walkthrough_works_as_written(empty_folder):
    (script,) = blocks("docs/walkthrough.md", "python")
    (empty_folder / "model.py").write_text(script)
    follow("docs/walkthrough.md")


def test_every_link_of_the_manual_has_its_page_and_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor and file.exists() else []
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            if not file.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert not broken

"""Opens a SOURCE as a decoder: a checkpoint, or a module that first has to verify."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from checkpoints.checkpoint import Checkpoint
from checkpoints.files import local_path
from checkpoints.formats.huggingface import CONFIG, read_family
from checkpoints.sources import choose_tokenizer, open_checkpoint
from checkpoints.tokenizer import Tokenizer
from hlo.formats.program import Program
from hlo.formats.sources import is_program, open_program
from hlo.verify.expectation import AUTO
from hlo.verify.report.record import Report
from hlo.verify.report.text import a_family, headline
from hlo.verify.verifier import verify_file
from hlo.verify.weights import own_checkpoint, own_tokenizer
from model.errors import InputError

logger = logging.getLogger("hloserve")


@dataclass(frozen=True)
class VerifiedModule:
    """A module with the verifier's report on it, and the checkpoint that the user named for it, if any."""

    program: Program
    report: Report
    weights: Checkpoint | None

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The weights with which the Flax model stands in for the module. Raises InputError if it cannot."""
        if self.report.verdict != "match":
            raise InputError(f"{self.program.path} did not verify. {headline(self.report)}")
        return self.weights or own_checkpoint(self.program.path, self.report)

    def problem(self) -> str | None:
        """Why the Flax model cannot stand in for the module, or None if it can."""
        try:
            _ = self.checkpoint
        except InputError as error:
            return str(error)
        return None

    def tokenizer(self) -> Tokenizer:
        return self.weights.tokenizer if self.weights else own_tokenizer(self.program.path)

    def summary(self) -> dict[str, Any]:
        verdict = self.report.to_json()
        return {key: verdict[key] for key in ("file", "sha256", "verdict", "family", "assumed", "settled")}


def verify_for_serving(program: Program, weights: str | Path | None, revision: str | None = None) -> VerifiedModule:
    """Verifies a module against the checkpoint `weights`, its own config.json, or else the nearest family."""
    checkpoint = open_checkpoint(weights, revision=revision) if weights else None
    logger.info("Verifying %s", program.path)
    report = verify_file(program, family=AUTO, config=None if checkpoint else _own_config(program), weights=checkpoint)
    if report.verdict == "match":
        logger.info("It matches the Flax model, as %s.", a_family(report.family))
    return VerifiedModule(program, report, checkpoint)


def _own_config(program: Program) -> Path | None:
    """A config.json in the module's folder, if it is of a family that is served."""
    with suppress(InputError):
        read_family(program.path / CONFIG)
        return program.path / CONFIG
    return None


def open_source(
    source: str | Path | VerifiedModule,
    weights: str | Path | None = None,
    tokenizer: str | Path | None = None,
    revision: str | None = None,
) -> Checkpoint:
    """Opens a checkpoint, or verifies a module and opens it as one.

    `revision` is that of the checkpoint on the hub, whether SOURCE or `weights` names it.
    """
    if not isinstance(source, VerifiedModule) and is_program(path := local_path(source)):
        source = verify_for_serving(open_program(path), weights, revision)
    if isinstance(source, VerifiedModule):
        checkpoint = source.checkpoint
    elif weights:
        raise InputError(f"--weights goes with a StableHLO module (.mlir), and {source} is not one")
    else:
        checkpoint = open_checkpoint(source, revision=revision)
    return replace(checkpoint, tokenizer=choose_tokenizer(checkpoint.tokenizer, tokenizer))

"""Opens a SOURCE as a decoder: a checkpoint, or a module that first has to verify."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from hlo.formats.bundle import own_tokenizer, read_manifest
from hlo.formats.program import Program
from hlo.formats.sources import is_program, open_program
from hlo.verify.expectation import AUTO
from hlo.verify.report.record import Report
from hlo.verify.report.text import a_family, headline
from hlo.verify.verifier import verify_file
from hlo.verify.weights import own_checkpoint, with_checkpoint
from hloserve.checkpoints.checkpoint import Checkpoint
from hloserve.checkpoints.files import local_path
from hloserve.checkpoints.formats.huggingface import CONFIG, read_family
from hloserve.checkpoints.sources import choose_tokenizer, open_checkpoint
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError

logger = logging.getLogger("hloserve")


@dataclass(frozen=True)
class VerifiedModule:
    """A module with the verifier's report on it, and the checkpoint that the user named for it, if any."""

    program: Program
    report: Report
    weights: Checkpoint | None
    max_context: int | None = None  # The one that the user asked for.

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The weights with which the Flax model stands in for the module. Raises InputError if it cannot."""
        if self.report.verdict != "match":
            raise InputError(f"{self.program.path} did not verify. {headline(self.report)}")
        return self.weights or own_checkpoint(self.program.path, self.report, self.max_context)

    def problem(self) -> str | None:
        """Why the Flax model cannot stand in for the module, or None if it can."""
        try:
            _ = self.checkpoint
        except InputError as error:
            return str(error)
        return None

    def with_weights(self) -> Program:
        """The program, with the checkpoint that was named for it as its inputs' defaults."""
        if not self.weights or self.report.verdict != "match":
            return self.program
        return self.program.with_function(with_checkpoint(self.program.function(), self.report, self.weights))

    def tokenizer(self) -> Tokenizer:
        return self.weights.tokenizer if self.weights else own_tokenizer(self.program.path)

    def summary(self) -> dict[str, Any]:
        verdict = self.report.to_json()
        return {key: verdict[key] for key in ("file", "sha256", "verdict", "family", "assumed", "settled")}


def verify_for_serving(
    program: Program,
    weights: str | Path | None,
    revision: str | None = None,
    tokenizer: str | Path | None = None,
    max_context: int | None = None,
) -> VerifiedModule:
    """Verifies a module at the context that it will be served at.

    It is checked against the checkpoint `weights`, or a config that it agrees with, or else the nearest family.
    """
    checkpoint = open_checkpoint(weights, revision=revision) if weights else None
    logger.info("Verifying %s", program.path)
    manifest = read_manifest(program.path) if program.path.is_dir() and not checkpoint else None
    context = max_context or (manifest.max_positions if manifest else None)
    for config in chain(() if checkpoint or manifest else _configs(program, tokenizer), [None]):
        report = verify_file(program, family=AUTO, config=config, weights=checkpoint, context=context)
        if report.verdict == "match" or not report.binding:  # No config makes a decoder of what is none.
            break
        if config:
            name = config.name if isinstance(config, Checkpoint) else config
            logger.info("The config of %s does not describe it. %s", name, headline(report))
    if report.verdict == "match":
        logger.info("It matches the Flax model, as %s, and shows %d positions.", a_family(report.family), report.reach)
    return VerifiedModule(program, report, checkpoint, max_context)


def _configs(program: Program, tokenizer: str | Path | None) -> Iterator[Path | Checkpoint]:
    """The configs of served families that may be the module's: the one in its folder, and the tokenizer's."""
    with suppress(InputError):
        read_family(program.path / CONFIG)
        yield program.path / CONFIG
    if tokenizer:
        path = local_path(tokenizer)
        is_vocabulary = path.is_file() and path.suffix in (".json", ".model")
        with suppress(InputError):
            yield open_checkpoint(path.parent if is_vocabulary else tokenizer, needs_weights=False)


def open_source(
    source: str | Path | VerifiedModule,
    weights: str | Path | None = None,
    tokenizer: str | Path | None = None,
    revision: str | None = None,
    max_context: int | None = None,
) -> Checkpoint:
    """Opens a checkpoint, or verifies a module and opens it as one.

    `revision` is that of the checkpoint on the hub, whether SOURCE or `weights` names it.
    """
    if not isinstance(source, VerifiedModule) and is_program(path := local_path(source)):
        source = verify_for_serving(open_program(path), weights, revision, tokenizer, max_context)
    if isinstance(source, VerifiedModule):
        checkpoint = source.checkpoint
    elif weights:
        raise InputError(f"--weights goes with a StableHLO module (.mlir), and {source} is not one")
    else:
        checkpoint = open_checkpoint(source, revision=revision)
    return replace(checkpoint, tokenizer=choose_tokenizer(checkpoint.tokenizer, tokenizer))

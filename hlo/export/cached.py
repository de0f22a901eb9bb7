"""Bundles in the disk cache, so that a model of no listed family is exported only once."""

import contextlib
import logging
import re
import shutil
from dataclasses import replace
from pathlib import Path

from hlo.compile.cache import MAX_BYTES, Cache, mark_as_used
from hlo.export.transformers_model import export_language_model, needs_tracing, require_config, require_pytorch
from hlo.formats.bundle import is_bundle
from hlo.formats.program import Program
from hlo.formats.sources import is_program, open_program
from hloserve.checkpoints.files import fingerprint, local_path
from hloserve.checkpoints.formats.sentence_transformers import settings_files
from hloserve.checkpoints.writing import remove_abandoned
from hloserve.model.errors import InputError, about

logger = logging.getLogger("hloserve")

_ENTRY = re.compile(r"[0-9a-f]{40}\.bundle")  # A folder that holds one bundle, under its model's name.


def open_as_program(source: str | Path, revision: str | None = None, *, may_export: bool = True) -> Program | None:
    """A module, or the bundle of a model of no listed family. None for a checkpoint that needs no exporting."""
    if is_program(path := local_path(source)):
        return open_program(path)
    if not needs_tracing(source := str(source), revision):
        return None
    return replace(open_program(cached_bundle(source, revision, may_export=may_export)), exported_from=source)


def cached_bundle(source: str, revision: str | None = None, *, may_export: bool = True) -> Path:
    """The bundle of a model in a folder or on the hub. Only if the cache lacks it is PyTorch needed, to export it."""
    with about(source):
        folder, is_local = require_config(source, revision), local_path(source).exists()
        # A folder of the hub's is named by its commit, so a model's weights need not be there to recognise it.
        commit = None if is_local else folder.name
        version = fingerprint({*folder.iterdir(), *settings_files(folder)}) if is_local else f"{source}@{commit}"
        bundle = _bundle_path(folder.resolve().name if is_local else source.rpartition("/")[2], version)
        if not (bundle and is_bundle(bundle)):
            require_pytorch(folder)
            if not may_export:
                raise InputError("it is of no listed family, so only its bundle can tell; run `hloserve export` first")
            if not bundle:
                raise InputError("it cannot be kept in the disk cache; run `hloserve export`, and serve that bundle")
            _export(source, commit, bundle)
    mark_as_used(bundle.parent)
    trim_bundles(bundle.parent.parent, MAX_BYTES, keep=bundle)
    return bundle


def _bundle_path(name: str, version: str | None) -> Path | None:
    """Where the bundle belongs, or None if the cache is off or the model's files cannot be told from others."""
    link = Cache().link_file(f"the bundle of {name}: {version}") if version else None
    return link and link.with_suffix(".bundle") / name


def _export(source: str, commit: str | None, bundle: Path) -> None:
    logger.info("Exporting %s into %s. This is done once.", source, bundle)
    try:
        for check in export_language_model(source, bundle, revision=commit):
            logger.info("%s", check)
    except InputError:
        if not is_bundle(bundle):  # Otherwise another process was quicker.
            with contextlib.suppress(OSError):
                bundle.parent.rmdir()
            raise


def own_bundles(folder: Path) -> dict[Path, int]:
    """The bundles in the cache's folder, with their bytes. The one that was used last is in front."""
    found = []
    for entry in folder.iterdir():
        with contextlib.suppress(OSError):  # Another process may be trimming.
            if _ENTRY.fullmatch(entry.name) and not entry.is_symlink():
                for bundle in filter(is_bundle, entry.iterdir()):
                    size = sum(file.stat().st_size for file in bundle.rglob("*") if file.is_file())
                    found.append((entry.stat().st_mtime, bundle, size))
    return {bundle: size for _, bundle, size in sorted(found, reverse=True)}


def trim_bundles(folder: Path, limit: int, keep: Path | None = None) -> None:
    """Removes what killed exports left, and the bundles from where they come to `limit` bytes."""
    for entry in folder.glob("*.bundle"):
        if _ENTRY.fullmatch(entry.name):
            remove_abandoned(entry, ".+")
    total = 0
    for bundle, size in own_bundles(folder).items():
        if (total := total + size) >= limit and bundle != keep:
            shutil.rmtree(bundle.parent, ignore_errors=True)

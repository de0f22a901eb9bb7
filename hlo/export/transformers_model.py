"""Exports a language model or a text encoder of any architecture that transformers has, by folder or hub id."""

import logging
from importlib.util import find_spec
from pathlib import Path

from hlo.export.checked import Check, write_checked
from hlo.export.traced import Traced
from hlo.formats.sources import is_program
from hloserve.checkpoints import hub
from hloserve.checkpoints.files import local_path
from hloserve.checkpoints.formats.huggingface import CONFIG, WEIGHT_FILES, read_family
from hloserve.checkpoints.formats.huggingface_encoder import is_encoder
from hloserve.checkpoints.formats.sentence_transformers import is_text_encoder
from hloserve.checkpoints.sources import choose_tokenizer, has_meta_form
from hloserve.model.errors import InputError, about
from hloserve.model.families.bert import ENCODER_TYPES

logger = logging.getLogger("hloserve")


def _config_folder(source: str, revision: str | None = None) -> Path | None:
    """The folder with the config.json of a model in transformers' form. Of one on the hub, only that is fetched."""
    if is_program(path := local_path(source)):
        return None
    if not (source and path.exists()):
        return hub.fetch_config(source, revision)
    if revision:
        raise InputError(f"--revision goes with a model on the hub, and {source} is a path here")
    folder = path.parent if path.is_file() and any(map(path.match, [CONFIG, *WEIGHT_FILES])) else path
    return folder if (folder / CONFIG).is_file() else None


def needs_tracing(source: str, revision: str | None = None, *, to_export: bool = False) -> bool:
    """Whether the source is a model in transformers' form that no listed family describes.

    The listed encoders are served as they are, and traced only `to_export` them.
    """
    folder = _config_folder(source, revision)
    if not folder or has_meta_form(folder):
        return False
    return to_export if is_encoder(folder) else _why_no_family(folder) is not None


def _why_no_family(folder: Path) -> str | None:
    if is_text_encoder(folder):
        return f"of encoders, only {', '.join(ENCODER_TYPES)} are listed"
    try:
        read_family(folder / CONFIG)
    except InputError as error:
        return str(error).removeprefix(f"{folder / CONFIG}: ")
    return None


def require_pytorch(folder: Path) -> None:
    """Refuses a model that cannot be exported here, before its weights are fetched."""
    if not all(map(find_spec, ("torch", "transformers"))):
        reason = f"{why}. " if (why := _why_no_family(folder)) else ""
        raise InputError(
            f"{reason}To export it from PyTorch, install hloserve again with its torch extra: "
            'pip install ".[torch]" in its clone, or pip install "hloserve[torch] @ git+URL"'
        )
    from hlo.export.pytorch.loading import check_config

    check_config(folder)


def require_config(source: str, revision: str | None) -> Path:
    if not (folder := _config_folder(source, revision)):
        raise InputError(f"it has no {CONFIG}, so it is no model that transformers loads")
    return folder


def export_language_model(
    source: str,
    out: Path,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    max_context: int | None = None,
    tokenizer: str | None = None,
) -> list[Check]:
    """Writes a bundle that maps token ids to logits or to hidden states, and returns how it compares with PyTorch."""

    def trace() -> Traced:
        require_pytorch(folder := require_config(source, revision))
        from hlo.export.pytorch.language_model import trace_language_model
        from hlo.export.pytorch.loading import is_causal, load_model, load_tokenizer
        from hlo.export.pytorch.text_encoder import trace_encoder

        if not local_path(source).exists():
            folder = hub.fetch_any_architecture(source, folder.name)  # That name is the commit.
        logger.info("Loading %s in PyTorch", source)
        if not is_causal(folder):
            return trace_encoder(folder, dtype, tokenizer, max_context)
        model = load_model(folder, dtype)
        return trace_language_model(
            model, choose_tokenizer(load_tokenizer(folder, model.config), tokenizer), max_context
        )

    with about(source):
        return write_checked(trace, out)

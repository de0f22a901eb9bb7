"""A module that has a tokenizer and gives vectors or scores, as an encoder."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax

from hlo.compile.incremental.obstacle import failure_as_obstacle
from hlo.formats.bundle import TEXT_SETTINGS, own_tokenizer
from hloserve.checkpoints.checkpoint import EncoderCheckpoint
from hloserve.checkpoints.sources import choose_tokenizer_with_folder
from hloserve.model.errors import InputError, OutOfMemoryError
from server.encoders.text_function import NoEncoderError, TextFunction, may_encode, read_text_function
from server.encoders.trials import Trials, with_masks
from server.engine.startup.module_source import ModuleSource

logger = logging.getLogger("hloserve")


@dataclass(frozen=True)
class ModuleEncoder:
    """A module that takes texts, and the step that runs them packed if one could be derived."""

    source: ModuleSource
    text: TextFunction
    packed: EncoderCheckpoint | None

    @classmethod
    def find(cls, source: ModuleSource, device: jax.Device | None, *, takes_tokenizer: bool) -> "ModuleEncoder | None":
        """None if the module is no encoder, or has no tokenizer. `takes_tokenizer` says that --tokenizer is for it.

        It is tried on the device. Without one it is good only for planning.
        """
        trials = Trials(device) if device else None
        text = _find_text_function(source, source.tokenizer if takes_tokenizer else None, trials)
        return cls(source, text, _try_packing(source, text, trials)) if text else None


def _find_text_function(
    source: ModuleSource, named_tokenizer: str | Path | None, trials: Trials | None
) -> TextFunction | None:
    program = source.program
    function = program.find_entry()
    if source.is_forced or source.weights or not function or not may_encode(function):
        return None
    if "no encoder" in source.memo.outcomes:
        return None
    try:
        tokenizer, named_folder = choose_tokenizer_with_folder(own_tokenizer(program.path), named_tokenizer)
        if not tokenizer.backend:
            return None
        # A bundle's own settings count before those that lie beside the tokenizer.
        settings = program.path / TEXT_SETTINGS
        tokenizer_folder = named_folder if named_tokenizer else program.path
        if not settings.is_dir() and tokenizer_folder and tokenizer_folder.is_dir():
            settings = tokenizer_folder
        text = read_text_function(function, program.source, tokenizer, settings)
        masks = source.memo.recall("masks", partial(trials.settle_masks, text)) if trials else {}
    except OutOfMemoryError:
        raise
    except NoEncoderError as error:
        logger.debug("%s is no text encoder: %s", program.source, error)
        source.memo.remember("no encoder", error)
        return None
    except InputError as error:
        if named_tokenizer or program.exported_from:  # Then it was not meant to take only tensors.
            raise
        logger.warning("%s takes no texts: %s", program.source, error)
        return None
    return with_masks(text, masks)


def _try_packing(source: ModuleSource, text: TextFunction, trials: Trials | None) -> EncoderCheckpoint | None:
    try:
        with failure_as_obstacle():
            return _pack(source, text, trials)
    except OutOfMemoryError:
        raise
    except InputError as error:
        logger.warning("%s runs each text by itself. Its texts cannot be packed: %s", text.encoder.name, error)
        return None


def _pack(source: ModuleSource, text: TextFunction, trials: Trials | None) -> EncoderCheckpoint:
    from hlo.compile.incremental.packed import derive_packing  # A start that derives nothing does without it.

    function, inputs, output, encoder, padding_id = text
    logger.info("Deriving a step from the graph of %s", encoder.name)
    packing = derive_packing(function, inputs, function.outputs.index(output), encoder.max_length, padding_id)
    fields = vars(replace(encoder, padding_id=packing.padding_id))
    packed = EncoderCheckpoint(**fields, step=packing.step, tensors=packing.tensors)
    if trials:
        compare = partial(trials.compare_packing, text, packed, source.options.threads, is_exact=packing.is_exact)
        source.memo.recall(f"packed on {trials.device.platform}", compare)
    return packed

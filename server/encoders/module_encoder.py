"""A module that has a tokenizer and gives vectors or scores, as an encoder."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import jax

from hlo.compile.incremental.obstacle import failure_as_obstacle
from hlo.formats.bundle import TEXT_SETTINGS, own_tokenizer
from hloserve.checkpoints.checkpoint import EncoderCheckpoint
from hloserve.checkpoints.sources import choose_tokenizer, find_tokenizer
from hloserve.model.errors import InputError, OutOfMemoryError
from server.encoders.text_function import NoEncoderError, TextFunction, may_encode, read_text_function
from server.encoders.trials import compare_packing, settle_masks, with_masks
from server.engine.startup.module_source import ModuleSource

logger = logging.getLogger("hloserve")


@dataclass(frozen=True)
class ModuleEncoder:
    """It is tried on its device. Without one it is good only for planning."""

    source: ModuleSource
    text: TextFunction
    device: jax.Device | None

    @classmethod
    def find(cls, source: ModuleSource, device: jax.Device | None, *, takes_tokenizer: bool) -> "ModuleEncoder | None":
        """None if the module is no encoder, or has no tokenizer. `takes_tokenizer` says that --tokenizer is for it."""
        program, named = source.program, source.tokenizer if takes_tokenizer else None
        function = program.find_entry()
        if source.is_forced or source.weights or not function or not may_encode(function):
            return None
        if "no encoder" in source.memo.outcomes:
            return None
        try:
            if not (tokenizer := choose_tokenizer(own_tokenizer(program.path), named)).backend:
                return None
            folders = [program.path / TEXT_SETTINGS, find_tokenizer(named) if named else program.path]
            settings = next((each for each in folders if each.is_dir()), folders[0])
            text = read_text_function(function, program.source, tokenizer, settings)
            masks = source.memo.recall("masks", partial(settle_masks, text, device)) if device else {}
        except OutOfMemoryError:
            raise
        except NoEncoderError as error:
            logger.debug("%s is no text encoder: %s", program.source, error)
            source.memo.remember("no encoder", error)
            return None
        except InputError as error:
            if named or program.exported_from:  # Then it was not meant to take only tensors.
                raise
            logger.warning("%s takes no texts: %s", program.source, error)
            return None
        return cls(source, with_masks(text, masks), device)

    def packed(self) -> EncoderCheckpoint | None:
        """None if its texts cannot be packed."""
        try:
            with failure_as_obstacle():
                return self._derive()
        except OutOfMemoryError:
            raise
        except InputError as error:
            logger.warning("%s runs each text by itself. Its texts cannot be packed: %s", self.text.encoder.name, error)
            return None

    def _derive(self) -> EncoderCheckpoint:
        from hlo.compile.incremental.packed import derive_packing  # A start that derives nothing does without it.

        function, inputs, output, encoder, padding_id = self.text
        logger.info("Deriving a step from the graph of %s", encoder.name)
        packing = derive_packing(function, inputs, function.outputs.index(output), encoder.max_length, padding_id)
        fields = vars(replace(encoder, padding_id=packing.padding_id))
        packed = EncoderCheckpoint(**fields, step=packing.step, tensors=packing.tensors)
        if self.device:
            given = self.text, packed, self.device, self.source.options.threads
            compare = partial(compare_packing, *given, is_exact=packing.is_exact)
            self.source.memo.recall(f"packed on {self.device.platform}", compare)
        return packed

"""A module that has a tokenizer and gives vectors or scores, as an encoder."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np

from hlo.compile.incremental.obstacle import failure_as_obstacle
from hlo.compile.incremental.packed import derive_packing
from hlo.compile.weight_store import WeightStore
from hlo.formats.bundle import TEXT_SETTINGS, own_tokenizer
from hlo.ir.error import relative_error
from hlo.run.executable import Executable
from hlo.run.model import Model
from hloserve.checkpoints.checkpoint import EncoderCheckpoint
from hloserve.checkpoints.sources import choose_tokenizer, find_tokenizer
from hloserve.model.devices import platform_of
from hloserve.model.errors import InputError, OutOfMemoryError
from server.encoders.plan import plan_encoder
from server.encoders.runner import EncoderRunner
from server.encoders.text_function import NoEncoderError, TextFunction, may_encode, read_text_function
from server.encoders.texts import Text
from server.encoders.whole import WholeRunner
from server.engine.options import Options
from server.engine.startup.module_source import ModuleSource

logger = logging.getLogger("hloserve")

_COMPARED = 150, 7  # The lengths of the texts that packing is tried on. The first takes several blocks of keys.
# The typical error of a result, as a share of its size: for a module that computes in float32, and for one that rounds.
_EXACT, _ROUNDED = 5e-3, 0.1


@dataclass(frozen=True)
class ModuleEncoder:
    source: ModuleSource
    text: TextFunction

    @classmethod
    def find(cls, source: ModuleSource, *, takes_tokenizer: bool) -> "ModuleEncoder | None":
        """None if the module is no encoder, or has no tokenizer. `takes_tokenizer` says that --tokenizer is for it."""
        program, named = source.program, source.tokenizer if takes_tokenizer else None
        function = program.find_entry()
        if source.is_forced or source.weights or not function or not may_encode(function):
            return None
        if isinstance(source.memo.outcomes.get("encoder"), str):
            return None
        if not (tokenizer := choose_tokenizer(own_tokenizer(program.path), named)).backend:
            return None
        folders: list[Path] = [program.path / TEXT_SETTINGS, find_tokenizer(named) if named else program.path]
        settings = next((each for each in folders if each.is_dir()), folders[0])
        try:
            return cls(source, read_text_function(function, program.source, tokenizer, settings))
        except NoEncoderError as error:
            logger.debug("It is no text encoder: %s", error)
            source.memo.remember("encoder", error)
            return None

    def packed(self, device: jax.Device | None) -> EncoderCheckpoint | None:
        """It is compared with the module on the device. Without one it is good only for planning."""
        try:
            with failure_as_obstacle():
                checkpoint, is_exact = self._derive()
                if device:
                    self.source.memo.recall(
                        f"packed on {device.platform}", lambda: self._compare(checkpoint, is_exact, device)
                    )
        except OutOfMemoryError:
            raise
        except InputError as error:
            logger.warning("%s runs each text by itself. Its texts cannot be packed: %s", self.text.encoder.name, error)
            return None
        return checkpoint

    def _derive(self) -> tuple[EncoderCheckpoint, bool]:
        """With whether the module computes in float32."""
        function, inputs, output, encoder = self.text
        logger.info("Deriving a step from the graph of %s", encoder.name)
        place = function.outputs.index(output)
        packing = derive_packing(function, inputs, place, encoder.max_length, self.text.padding_id)
        checkpoint = EncoderCheckpoint(**vars(encoder), step=packing.step, tensors=packing.tensors)
        return replace(checkpoint, padding_id=packing.padding_id), packing.is_exact

    def _compare(self, checkpoint: EncoderCheckpoint, is_exact: bool, device: jax.Device) -> None:
        """Raises InputError if packed texts have other results than the module, untuned, gives for each."""
        rng, texts = np.random.default_rng(0), []
        ids = np.setdiff1d(np.arange(checkpoint.vocabulary, dtype=np.int32), self.text.padding_id)
        for length in np.clip(_COMPARED, self.text.inputs.lengths[0], checkpoint.max_length):
            types = np.arange(length) > length // 2 if checkpoint.has_token_types else np.zeros(length)
            texts.append(Text(rng.choice(ids, length), types.astype(np.int8)))
        module = Model([Executable(self.text.function, WeightStore(device), None)])
        expected = WholeRunner(module, self.text).run(texts)
        plan = plan_encoder(checkpoint, Options(threads=self.source.options.threads), platform_of(device))
        found = EncoderRunner(checkpoint, plan, device, [sum(len(each.tokens) for each in texts) + 1]).run(texts)
        error = relative_error(np.concatenate(found), np.concatenate(expected), average=True)
        if not error <= (_EXACT if is_exact and device.platform == "cpu" else _ROUNDED):
            raise InputError(f"the step that was derived from it differs from it by {error:.2g}")

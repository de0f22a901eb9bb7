"""Runs an encoder's module on random texts before it serves: to see that it takes them, and to check its packing."""

import jax
import numpy as np

from hlo.compile.weight_store import WeightStore
from hlo.ir.analyses.inputs import MASK_VALUES, MaskValues
from hlo.ir.error import relative_error
from hlo.run.executable import Executable
from hlo.run.model import Model
from hloserve.checkpoints.checkpoint import EncoderCheckpoint
from hloserve.model.devices import platform_of
from hloserve.model.errors import InputError
from server.encoders.plan import plan_encoder
from server.encoders.runner import EncoderRunner
from server.encoders.text_function import TextFunction
from server.encoders.texts import Text
from server.encoders.whole import WholeRunner
from server.engine.options import Options

_SHORT, _LONG = 7, 150  # The texts' lengths. The second takes several blocks of keys.
# The typical error of a result, as a share of its size: for a module that computes in float32, and for one that rounds.
_EXACT, _ROUNDED = 5e-3, 0.1
_MARKS_THE_TEXT, _, _MARKS_THE_PADDING = MASK_VALUES


class Trials:
    """The trials of one module on one device. They share the module, which is loaded only if one of them runs."""

    def __init__(self, device: jax.Device) -> None:
        self.device = device
        self._untuned: Model | None = None

    def settle_masks(self, text: TextFunction) -> dict[str, MaskValues]:
        """What to pass in each mask whose meaning the graph does not show. Raises InputError if texts cannot be run.

        A mask is taken to mark the text, unless it then hides all of it.
        """
        padding_masks = [slot.name for slot, role in text.inputs.roles.items() if role == "padding_mask"]
        unknown = [name for name in padding_masks if not text.inputs.purposes[name].mask]
        for values in (_MARKS_THE_TEXT, _MARKS_THE_PADDING):
            masks = dict.fromkeys(unknown, values)
            one, other = self._run_module(with_masks(text, masks), _random_texts(text, [_SHORT, _SHORT]))
            if not unknown or (np.isfinite([one, other]).all() and (one != other).any()):
                return masks
        raise InputError(f"its result does not depend on the text, whatever is passed as {unknown[0]}")

    def compare_packing(
        self, text: TextFunction, packed: EncoderCheckpoint, threads: int | None, *, is_exact: bool
    ) -> None:
        """Raises InputError if packed texts have other results than the module gives for each."""
        texts = _random_texts(text, [_LONG, _SHORT])
        expected = self._run_module(text, texts)
        self._untuned = None  # There need not be room for its weights beside the step's.
        plan = plan_encoder(packed, Options(threads=threads), platform_of(self.device))
        runner = EncoderRunner(packed, plan, self.device, [sum(len(each.tokens) for each in texts) + 1])
        runner.compile()
        found = runner.run(texts)
        error = relative_error(np.concatenate(found), np.concatenate(expected), average=True)
        if not error <= (_EXACT if is_exact and self.device.platform == "cpu" else _ROUNDED):
            raise InputError(f"the step that was derived from it differs from it by {error:.2g}")

    def _run_module(self, text: TextFunction, texts: list[Text]) -> list[np.ndarray]:
        if self._untuned is None:
            self._untuned = Model([Executable(text.function, WeightStore(self.device), tuning=None)])
        return WholeRunner(self._untuned, text).run(texts)


def with_masks(text: TextFunction, masks: dict[str, MaskValues]) -> TextFunction:
    settled = {name: text.inputs.purposes[name]._replace(mask=values) for name, values in masks.items()}
    return text._replace(inputs=text.inputs._replace(purposes={**text.inputs.purposes, **settled}))


def _random_texts(text: TextFunction, lengths: list[int]) -> list[Text]:
    rng, encoder, texts = np.random.default_rng(0), text.encoder, []
    ids = np.setdiff1d(np.arange(encoder.vocabulary, dtype=np.int32), text.padding_id)
    for length in np.clip(lengths, text.inputs.lengths[0], encoder.max_length):
        types = (np.arange(length) > length // 2) & encoder.has_token_types
        texts.append(Text(rng.choice(ids, length), types.astype(np.int8)))
    return texts

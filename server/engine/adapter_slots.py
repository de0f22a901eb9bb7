"""Which of an engine's LoRA adapters has which place in its table, as they are loaded and unloaded."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from hloserve.model.errors import InputError
from hloserve.model.weights.adapters import Adapter
from server.engine.generation import Generation
from server.engine.request import UnknownAdapterError
from server.engine.runners.decoder_runner import DecoderRunner
from server.engine.runners.runner import Runner

MAX_LOADED = 64  # Each makes the compiled steps larger.


@dataclass(eq=False)
class Slot:
    """One loaded adapter, or the base model."""

    number: int  # As in `Selection.chosen`. Another adapter may have it later.
    cache_key: bytes = b""  # No other ever has this, so none reuses its pages of the prefix cache.
    users: weakref.WeakSet[Generation] = field(default_factory=weakref.WeakSet)


class AdapterSlots:
    """An engine's adapters by name. Any thread may use it.

    An adapter that is unloaded or replaced keeps its slot until the requests that began with it have ended.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._loads = runner, itertools.count()
        self._slots = [Slot(number) for number in range(1 + len(runner.limits.adapters))]
        self._named = dict(zip(runner.limits.adapters, self._slots[1:], strict=True))
        self._adapters: Sequence[Adapter] = runner.plan.adapters if isinstance(runner, DecoderRunner) else ()
        self._lock, self._loading = threading.Lock(), threading.Lock()  # Requests wait only for the first.

    @property
    def names(self) -> list[str]:
        with self._lock:
            return list(self._named)

    def assign(self, generations: Sequence[Generation]) -> None:
        """Gives each new request the slot of its adapter, which it keeps to its end."""
        with self._lock:
            for generation in generations:
                if (slot := self.find(generation.request.adapter)).number:
                    slot.users.add(generation)
                    generation.sequence.adapter = slot.number
                    generation.sequence.cache_scope += slot.cache_key

    def find(self, name: str | None) -> Slot:
        """An adapter's slot, or for None the base model's."""
        if not (slot := self._slots[0] if name is None else self._named.get(name)):
            names = ", ".join([*self._named]) or "none"
            raise UnknownAdapterError(f"there is no adapter named {name!r}; there is {names}")
        return slot

    def load(self, adapter: Adapter, *, replaces: bool) -> None:
        """Adds an adapter. That takes as long as compiling the model, unless it fits the slot of an earlier one."""
        assert isinstance(self._runner, DecoderRunner)
        with self._loading:
            with self._lock:
                if adapter.name in self._named and not replaces:
                    raise InputError(f"the adapter {adapter.name} is loaded already; set load_inplace to replace it")
                if adapter.name not in self._named and len(self._named) >= MAX_LOADED:
                    raise InputError(f"{MAX_LOADED} adapters are loaded, which is the limit; unload one first")
                free = [each.number - 1 for each in self._slots[1:] if self._is_free(each)]
            index, adapters = _placed(adapter, list(self._adapters), free)
            self._runner.change_adapters(adapters)
            with self._lock:
                self._adapters = adapters
                self._named[adapter.name] = slot = Slot(index + 1, b"load %d" % next(self._loads))
                self._slots[slot.number : slot.number + 1] = [slot]

    def unload(self, name: str) -> None:
        with self._lock:
            self.find(name)
            del self._named[name]

    def _is_free(self, slot: Slot) -> bool:
        return slot not in self._named.values() and all(each.outcome for each in slot.users)


def _placed(new: Adapter, adapters: list[Adapter], free: list[int]) -> tuple[int, list[Adapter]]:
    """Where a new adapter goes, and the table with it. One of the same ranks is replaced, which keeps the layout."""
    index = next((each for each in free if adapters[each].ranks == new.ranks), None)
    if index is None:
        index = min(free, default=len(adapters))
        adapters = [Adapter("", {}) if at in free else each for at, each in enumerate(adapters)]
    return index, [*adapters[:index], new, *adapters[index + 1 :]]

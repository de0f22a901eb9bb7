"""The three ways in which a module can generate, best first.

    family   The module is proved to be a listed family, whose Flax model runs its weights.
    derived  The engine runs a step that is derived from the module's graph.
    whole    The module is run on the whole text for each token.

What is found out about a module is kept in the disk cache. A later start then neither verifies nor derives anything,
unless the compiled programs or the packed weights have gone.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from hlo.compile.digest import digest
from hlo.compile.incremental.obstacle import NotCausalError, failure_as_obstacle
from hlo.compile.incremental.roles import ROLES, Inputs, read_inputs
from hlo.formats.bundle import own_tokenizer
from hlo.formats.program import Function, Program
from hlo.run.model import Model
from hloserve.checkpoints.checkpoint import Checkpoint, DerivedModel, LanguageModel, StoredTensor
from hloserve.checkpoints.files import local_path
from hloserve.checkpoints.sources import choose_tokenizer
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.devices import device_name
from hloserve.model.errors import InputError, OutOfMemoryError, about
from hloserve.model.kernels.interface import Kernels
from hloserve.model.spec import ModelSpec, Shape
from hloserve.model.step import Batch, Caches, Parameters, StepSpec
from hloserve.model.weights.formats import Format, Tensor
from server.engine.options import Options
from server.engine.runners.peers import Peers
from server.engine.startup.memo import Memo, files_key
from server.engine.whole.runner import ModuleRunner

if TYPE_CHECKING:
    from hlo.compile.incremental.derive import Derivation
    from hlo.verify.source import VerifiedModule

logger = logging.getLogger("hloserve")

_DERIVED = "%s generates with a step that is derived from its graph, and that has been compared with it."

WHOLE_OPTIONS = (
    "--quant, --dtype, --kv-cache and --draft are for a model that the engine runs a token at a time, and --lora and "
    "--tensor-parallel for a listed family; any other module takes only --quant q8_0 or bf16, without --no-tune"
)


def needs_a_step(options: Options) -> bool:
    """Whether the options ask for something that a module cannot do if it is run whole."""
    return bool(options.lora or options.draft or options.kv_cache or options.tensor_parallel > 1)


class _Description(NamedTuple):
    """All of a model that planning needs."""

    spec: Any  # A family's `ModelSpec`, or a derived step's `StepSpec`.
    formats: Mapping[str, tuple[Format, Shape]]

    @classmethod
    def of(cls, spec: ModelSpec | StepSpec, tensors: Mapping[str, StoredTensor]) -> "_Description":
        return cls(spec, {name: (each.format, each.shape) for name, each in tensors.items()})

    def tensors(self, source: Callable[[], Mapping[str, StoredTensor]]) -> dict[str, StoredTensor]:
        def read(name: str) -> Tensor:
            return source()[name].read()

        return {name: StoredTensor(name, *each, partial(read, name)) for name, each in self.formats.items()}


@dataclass(frozen=True)
class _DerivedStep:
    """The `StepModel` of a module. It is derived only if it has to be compiled."""

    key: str
    spec: StepSpec = field(repr=False)
    derivation: Callable[[], "Derivation"] = field(repr=False)

    def shard(self, devices: int) -> "_DerivedStep":
        if devices > 1:
            raise InputError("--tensor-parallel is for a listed family, and this step is derived from a module's graph")
        return self

    def tables(self, context: int) -> list[np.ndarray]:
        return []

    def prepare(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        return weights

    def run(self, kernels: Kernels, parameters: Parameters, caches: Caches, batch: Batch) -> tuple[jax.Array, Caches]:
        with jax.core.eval_context():  # Deriving runs programs of its own, which are no part of the step being traced.
            program = self.derivation().program
        return program.run(kernels, parameters, caches, batch)


@dataclass(eq=False)
class ModuleSource:
    """One module. Each way to generate raises InputError, with the reason, if it is closed to this module.

    With `is_forced`, inputs whose roles nothing else tells go by their order. `inputs` names the files that gave
    the program some of its inputs.
    """

    program: Program
    options: Options
    weights: str | Path | None = None
    tokenizer: str | Path | None = None
    is_forced: bool = False
    inputs: tuple[str, ...] = ()

    @property
    def may_be_a_family(self) -> bool:
        """A model is exported for serving only if its config says that it is of none."""
        return not self.is_forced and (bool(self.weights) or not self.program.exported_from)

    def family(self) -> Checkpoint:
        if self.weights:
            checkpoint = self._verified.checkpoint
            return replace(checkpoint, tokenizer=choose_tokenizer(checkpoint.tokenizer, self.tokenizer))

        def describe() -> _Description:
            return _Description.of(self._verified.checkpoint.spec, self._verified.checkpoint.tensors)

        found = self.memo.recall("family", describe)
        tensors = found.tensors(lambda: self._verified.checkpoint.tensors)
        return Checkpoint(self.program.source, found.spec, tensors, self.chosen_tokenizer(), self.memo.key)

    def derived(self, peers: Peers | None, settled: Inputs | None = None) -> DerivedModel:
        """It is compared with the module on the `peers`. Without them it is good only for planning.

        `settled` has the inputs' roles, if running the module has confirmed those that were guessed.
        """
        derivation = cache(partial(self._derive, settled))

        def model(found: _Description) -> DerivedModel:
            step = _DerivedStep(
                self.memo.key or digest(np.random.default_rng().bytes(16)), found.spec, lambda: derivation()[2]
            )
            tensors = found.tensors(lambda: derivation()[2].tensors)
            return DerivedModel(self.program.source, step, tensors, Tokenizer(), self.memo.key)

        @failure_as_obstacle()
        def describe() -> _Description:
            try:
                function, inputs, (program, tensors, signature) = derivation()
            except NotCausalError as error:  # Running it on a few texts might not show that.
                self.memo.remember("whole", InputError(f"it is not a causal language model: {error}"))
                raise
            found = _Description.of(program.spec, tensors)
            if peers:
                from hlo.compile.incremental.reference import reference_logits
                from server.engine.startup.derived_check import compare_with_module

                sizes = program.spec.max_positions, program.spec.vocabulary
                text, expected = reference_logits(function, inputs, signature, *sizes, peers.devices[0])
                tolerance = compare_with_module(model(found), text, expected, self.options, peers)
                self.memo.remember(loose_stage, tolerance and (tolerance, len(text)))
            return found

        stage = f"derived on {peers.devices[0].platform if peers else 'cpu'} {bool(settled)}"
        loose_stage = f"{stage}, at a loose tolerance"
        # Such a pass stands only until there is room for a stricter comparison.
        loose_pass, known = self.memo.outcomes.get(loose_stage), self.memo.outcomes.get(stage)
        if peers and loose_pass and isinstance(known, _Description):
            from server.engine.startup.derived_check import choose_precision

            passed_at, tokens = loose_pass
            _, possible = choose_precision(model(known), tokens, self.options, peers)
            if possible < passed_at:
                self.memo.forget(stage)
        found = self.memo.recall(stage, describe) if peers or stage in self.memo.outcomes else describe()
        return replace(model(found), tokenizer=self.chosen_tokenizer())

    def whole(self, load: Callable[["ModuleSource"], Model], device: jax.Device) -> tuple[ModuleRunner, Inputs]:
        """The runner, and the inputs with the roles that it has settled on."""
        if isinstance(failure := self.memo.outcomes.get("whole"), str):
            raise InputError(failure)
        model = load(self)
        try:
            inputs = self._read_inputs(model.executables[0].function, model)
            runner = ModuleRunner(model, inputs, self.options, device_name(device), is_forced=self.is_forced)
        except InputError as error:
            self.memo.remember("whole", error)
            raise
        return runner, inputs._replace(roles=runner.roles, guessed=[])

    def to_plan(self) -> LanguageModel:
        """The model that the engine would run, with nothing loaded or compared."""
        if not self.may_be_a_family:
            return self.derived(None)
        try:
            return self.family()
        except InputError as error:
            with about(f"{str(error).rstrip('.')}. No step can be derived from its graph"):
                return self.derived(None)

    def summary(self) -> dict[str, Any] | None:
        """The verifier's verdict, for /info. There is none if the user named no module."""
        if self.program.exported_from:
            return None
        return self.memo.recall("summary", lambda: self._verified.summary())

    def remark(self) -> str:
        """To follow the reason why it cannot run: why no family stands in for it, if it was found to match one."""
        problem = self.memo.outcomes.get("family")
        is_match = isinstance(problem, str) and (self.summary() or {}).get("verdict") == "match"
        return f". On the tuned path: {problem}" if is_match else ""

    def with_weights(self) -> Program:
        """The program, with the checkpoint that was named for it as its inputs' defaults."""
        return self._verified.with_weights() if self.weights else self.program

    def chosen_tokenizer(self) -> Tokenizer:
        own = self._verified.tokenizer() if self.weights else own_tokenizer(self.program.path)
        return choose_tokenizer(own, self.tokenizer)

    @cached_property
    def _verified(self) -> "VerifiedModule":
        from hlo.verify.source import verify_for_serving  # It brings Flax, which a start from the cache does without.

        options = self.options
        return verify_for_serving(self.program, self.weights, options.revision, self.tokenizer, options.max_context)

    def _derive(self, settled: Inputs | None) -> tuple[Function, Inputs, "Derivation"]:
        from hlo.compile.incremental.derive import derive_program

        logger.info("Deriving a step from the graph of %s", self.program.source)

        def inputs_of(function: Function) -> Inputs:
            inputs = settled or self._read_inputs(function)
            if inputs.guessed and not self.is_forced:
                raise InputError(f"only their order tells what to pass as {inputs.guessed[0].name}")
            return inputs

        return derive_program(self.with_weights(), inputs_of, self.options.max_context)

    def _read_inputs(self, function: Function, model: Model | None = None) -> Inputs:
        from hlo.verify.weights import input_ports

        if self.program.exported_from and not self.weights:
            return read_inputs(function)
        verified = self._verified
        report = verified.report
        if not self.is_forced and verified.weights and report.verdict != "match":
            raise InputError(
                f"it would not be the model of {verified.weights.name}; name that with --tokenizer instead"
            )
        if report.binding and report.binding.signature.starts[0] and not function.own_dump:
            raise InputError("its tokens follow a full cache, so it cannot begin a text")
        is_verified = (entry := self.program.find_entry()) and (entry.name == function.name or model)
        ports = input_ports(function, report) if is_verified else {}
        roles = {name: "cache" if port.role in ("keys", "values") else port.role for name, port in ports.items()}
        return read_inputs(
            function, {name: role for name, role in roles.items() if role in ROLES}, model.required() if model else None
        )

    @cached_property
    def memo(self) -> Memo:
        """It is named by the module's files and all else that decides how it is served."""
        named = [self.tokenizer, *self.inputs, *(each.partition("=")[2] for each in self.inputs)]
        own = self.program.path
        paths = [own.parent if own.suffix.lower() == ".mil" else own, *(local_path(each) for each in named if each)]
        choices = str(self.program.path), str(self.tokenizer), self.inputs, self.options.max_context, self.is_forced
        return Memo(None if self.weights else files_key(paths, choices))


class Choice(NamedTuple):
    """The module that generates, and what the engine runs for it."""

    source: ModuleSource
    model: LanguageModel | ModuleRunner


def choose_module(
    sources: list[ModuleSource], peers: Peers, whole_model: Callable[[ModuleSource], Model]
) -> Choice | str:
    """The first module that can generate in the best way in which any can, or else the reasons why none can."""
    reasons: dict[ModuleSource, list[str]] = {source: [] for source in sources}

    def attempt(source: ModuleSource, way: Callable[[], Any], lead: str = "") -> Any:
        try:
            return way()
        except OutOfMemoryError:
            raise
        except InputError as error:
            reasons[source].append(f"{lead}{str(error).rstrip('.')}.")
            return None

    for source in (each for each in sources if each.may_be_a_family):
        if checkpoint := attempt(source, source.family):
            return Choice(source, checkpoint)
    if peers.count > 1:
        return " ".join(reason for own in reasons.values() for reason in own)

    best = None
    for source in sources:
        model = attempt(source, partial(source.derived, peers), "No step can be derived from its graph: ")
        if model and (not best or _continues(model, best[1])):
            best = source, model
    if best:
        if why := reasons[best[0]]:
            logger.info("No listed family can stand in for it, and none has to. The reason: %s", " ".join(why))
        logger.info(_DERIVED, best[0].program.source)
        return Choice(*best)

    for source in sources:
        lead = f"{source.program.source} cannot generate by itself: "
        if found := attempt(source, partial(source.whole, whole_model, peers.devices[0]), lead):
            runner, settled = found
            if runner.has_settled_roles and (model := attempt(source, partial(source.derived, peers, settled))):
                logger.info(_DERIVED, source.program.source)
                return Choice(source, model)
            logger.warning(
                "%s It generates by itself, and runs the whole text for each token.", " ".join(reasons[source])
            )
            return Choice(source, runner)
    return " ".join(reason for own in reasons.values() for reason in own)


def _continues(later: DerivedModel, first: DerivedModel) -> bool:
    """Whether the later model is the same with a longer context, as a decode's is beside its prefill's."""
    if later.step.spec.max_positions <= first.step.spec.max_positions:
        return False

    def contents(model: DerivedModel) -> dict[Shape, set[str]]:
        found = defaultdict(set)
        for tensor in model.tensors.values():
            found[tensor.shape].add(digest(tensor.floats()))
        return found

    def matrix_shapes(model: DerivedModel) -> list[Shape]:
        return sorted(each.shape for each in model.tensors.values() if len(each.shape) > 1)

    if matrix_shapes(later) != matrix_shapes(first):
        return False
    # A table of positions has the size of its context, so only what has a like shape in both is compared.
    own, others = contents(later), contents(first)
    return all(own[shape] == others[shape] for shape in own.keys() & others.keys())

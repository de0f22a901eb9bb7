"""Fetches a model from the Hugging Face hub, or finds it in the local cache.

A model is judged by its configuration before its weights are fetched, and only the files that will be read are.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors, utils

from hloserve.checkpoints.formats import huggingface, orbax_folder, peft, sentence_transformers
from hloserve.checkpoints.formats.gguf_config import families_of
from hloserve.checkpoints.formats.gguf_file import part_names
from hloserve.checkpoints.formats.gguf_header import first_value
from hloserve.checkpoints.formats.huggingface_encoder import is_encoder, read_encoder_config
from hloserve.checkpoints.tokenizers.encoders import WORD_PIECES
from hloserve.checkpoints.tokenizers.huggingface import BYTE_PAIR_FILES, PIECES, SETTINGS, SETTINGS_FILES, VOCABULARY
from hloserve.model.errors import InputError, about

# owner/name, then the path of a GGUF file, or a colon and its quantisation. Ollama's users write the host as well.
_ADDRESS = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/[\w.-]+)(?:/(.+\.gguf)|:([\w.-]+))?")
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # As in llama.cpp.
_NOT_A_MODEL = re.compile("mmproj|imatrix")
_HEADER_BYTES = 4096


def fetch_checkpoint(source: str, revision: str | None, *, needs_weights: bool) -> Path:
    """A folder, or a GGUF file. Without `needs_weights`, a config.json is enough."""
    repository, gguf_file = _open(source, revision)
    if gguf_file:
        return _fetch_gguf(repository, gguf_file)
    if orbax_folder.MANIFEST in repository.files:
        return repository.fetch(repository.files)
    folder = repository.fetch([huggingface.CONFIG])
    try:
        if is_encoder(folder):
            rename = read_encoder_config(folder).weight_name
            _fetch_text_settings(repository, folder)
        else:
            rename = huggingface.read_family(folder / huggingface.CONFIG)[0].weight_name
    except InputError as error:  # The path in the cache would tell the user nothing.
        raise InputError(str(error).replace(str(folder), repository.name)) from error
    if not needs_weights:
        return folder
    return repository.fetch([*_tokenizer_files(repository), *_weight_files(repository, rename)])


def fetch_config(source: str, revision: str | None) -> Path | None:
    """The folder with a model's config.json, or None if the model is stored in another form than transformers'."""
    repository, gguf_file = _open(source, revision)
    if gguf_file or huggingface.CONFIG not in repository.files:
        return None
    repository.fetch_any([sentence_transformers.MODULES])  # It tells an embedder from the language model in it.
    return repository.fetch([huggingface.CONFIG])


def fetch_any_architecture(source: str, revision: str | None) -> Path:
    """The folder of a model for transformers to load: its settings, tokenizer and safetensors, and none of its code."""
    repository, _ = _open(source, revision)
    weights = _weight_files(repository, lambda name: name)
    if VOCABULARY not in repository.files:
        repository.fetch_any(BYTE_PAIR_FILES)
    _fetch_text_settings(repository, repository.fetch([huggingface.CONFIG]))
    return repository.fetch([*_tokenizer_files(repository), *weights])


def fetch_adapter(source: str) -> Path:
    if not (address := _ADDRESS.fullmatch(source)) or any(address.groups()[1:]):
        raise _not_an_id(source)
    repository = _Repository(address[1], None)
    peft.read_config(repository.fetch([peft.CONFIG]))
    return repository.fetch([peft.WEIGHTS])


def fetch_tokenizer(source: str) -> Path:
    repository, gguf_file = _open(source, None)
    if gguf_file:
        return repository.fetch([first := part_names(gguf_file)[0]]) / first
    if not (files := _tokenizer_files(repository)):
        raise repository.lacks(VOCABULARY)
    repository.fetch_any([huggingface.CONFIG])
    _fetch_text_settings(repository, folder := repository.fetch(files))
    return folder


class _Repository:
    """One commit of a model: the hub's, or the cache's if the hub cannot be asked."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._revision, self._is_offline = name, revision, False
        with self._explained():
            try:
                self.files = huggingface_hub.list_repo_files(name, revision=revision)
            except (errors.HFValidationError, errors.RevisionNotFoundError):
                raise
            except Exception:  # The hub's client has changed its HTTP library, and with it the errors' classes.
                if (cached := self._cached_files()) is None:
                    raise
                self.files, self._is_offline = cached, True

    def fetch(self, names: Iterable[str]) -> Path:
        """The folder that the files are in. The hub's client shows a progress bar for each that it downloads."""
        for name in names:
            if name not in self.files:
                raise self.lacks(name)
            with self._explained():
                path = Path(
                    huggingface_hub.hf_hub_download(
                        self.name, name, revision=self._revision, local_files_only=self._is_offline
                    )
                )
            folder = path.parents[name.count("/")]
            self._revision = folder.name  # The commit, so that a push in between cannot mix two.
        return folder

    def fetch_any(self, names: Iterable[str]) -> None:
        """Downloads those of the files that the repository has."""
        if present := [name for name in names if name in self.files]:
            self.fetch(present)

    def first_bytes(self, name: str) -> bytes:
        """The start of a file that is not in the cache. Empty on a failure, which the download will then explain."""
        if self._is_offline or huggingface_hub.try_to_load_from_cache(self.name, name, revision=self._revision):
            return b""
        url = huggingface_hub.hf_hub_url(self.name, name, revision=self._revision)
        headers = utils.build_hf_headers() | {"Range": f"bytes=0-{_HEADER_BYTES - 1}"}
        with (
            contextlib.suppress(Exception),
            utils.get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply,
        ):
            return bytes(next(reply.iter_bytes(_HEADER_BYTES)))
        return b""

    def lacks(self, what: str) -> InputError:
        if self._is_offline:
            return InputError(f"the cache's copy of {self.name} has no {what}, and {_why_offline()}")
        return InputError(f"{self.name} has no {what}")

    def _cached_files(self) -> list[str] | None:
        try:
            folder = Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=self._revision, allow_patterns=[], local_files_only=True
                )
            )
        except errors.LocalEntryNotFoundError:
            return None
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        name, at = self.name, f" at revision {self._revision}" if self._revision else ""
        try:
            yield
        except errors.HFValidationError as error:
            raise _not_an_id(name) from error
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{name} has no branch, tag or commit {self._revision}") from error
        except errors.GatedRepoError as error:
            raise InputError(
                f"{name} is gated: accept its licence at https://huggingface.co/{name}, then run `hf auth login`"
            ) from error
        except Exception as error:
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if getattr(response, "status_code", None) in (401, 403, 404):
                raise InputError(
                    f"{name} is not a folder here, and the hub will not give a model of that name{at}: "
                    "check the spelling, or run `hf auth login` if it is private or gated"
                ) from error
            if type(error) in (OSError, PermissionError):  # Such as a full disk.
                raise InputError(f"{name} cannot be downloaded: {error}") from error
            raise InputError(f"{name}{at} is not a folder here or in the cache, and {_why_offline()}") from error


def _why_offline() -> str:
    return "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the hub cannot be reached"


def _not_an_id(source: str) -> InputError:
    return InputError(f"{source}: no such file or folder, and it is not a hub id of the form owner/name")


def _open(source: str, revision: str | None) -> tuple[_Repository, str | None]:
    """The repository, and the GGUF file in it that is meant, if one is."""
    if not (address := _ADDRESS.fullmatch(source)) or address[1].endswith(".gguf"):
        raise _not_an_id(source)
    name, file, tag = address.groups()
    repository = _Repository(name, revision)
    has_own_weights = {huggingface.SINGLE_FILE, huggingface.INDEX} & set(repository.files)
    if tag or (not file and not has_own_weights and any(each.endswith(".gguf") for each in repository.files)):
        file = _choose_gguf(repository, None if tag == "latest" else tag)
    return repository, file


def _choose_gguf(repository: _Repository, tag: str | None) -> str:
    """The GGUF file that a tag picks.

    A tag is a file's name, or a word of it in either case. A name that ends with the word comes first.
    """
    models = [name for name in repository.files if name.endswith(".gguf") and not _NOT_A_MODEL.search(name)]
    models = sorted({part_names(name)[0] for name in models}, key=lambda name: (len(name), name))
    for word in map(re.escape, [tag] if tag else _DEFAULT_TAGS):
        for ending in (r"(-\d{5}-of-\d{5})?(\.gguf)?$", r"[-./]"):
            if chosen := [name for name in models if re.search(rf"(^|[-._/]){word}{ending}", name, re.IGNORECASE)]:
                return chosen[0]
    if tag or not models:
        others = f"; it has {', '.join(models[:40])}" if models else ""
        raise repository.lacks(f"GGUF file of a model{f' for {tag}' if tag else ''}{others}")
    return models[0]


def _fetch_gguf(repository: _Repository, name: str) -> Path:
    parts = part_names(name)
    if parts[0] in repository.files and (
        architecture := first_value(repository.first_bytes(parts[0]), "general.architecture")
    ):
        with about(f"{repository.name}/{parts[0]}"):
            families_of(architecture)
    return repository.fetch(parts) / parts[0]


def _fetch_text_settings(repository: _Repository, folder: Path) -> None:
    repository.fetch_any([*sentence_transformers.SETTINGS_FILES, SETTINGS])
    repository.fetch_any(sentence_transformers.module_files(folder, repository.files))


def _tokenizer_files(repository: _Repository) -> list[str]:
    vocabularies = [name for name in (VOCABULARY, PIECES, WORD_PIECES) if name in repository.files]
    return [*vocabularies[:1], *(name for name in SETTINGS_FILES if name in repository.files)]


def _weight_files(repository: _Repository, rename: huggingface.Renaming) -> list[str]:
    if huggingface.SINGLE_FILE in repository.files:
        return [huggingface.SINGLE_FILE]
    if huggingface.INDEX in repository.files:
        return huggingface.shards_in_use(repository.fetch([huggingface.INDEX]), rename)
    raise repository.lacks(f"{huggingface.SINGLE_FILE} (pickled .bin weights are not read)")

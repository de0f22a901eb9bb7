"""The checksums of a folder's files, in the form that `sha256sum --check` reads."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hloserve.checkpoints.files import reading
from hloserve.model.errors import InputError

FILE = "SHA256SUMS"


def write_checksums(folder: Path) -> None:
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    lines = (f"{digest}  {name}\n" for name, digest in zip(names, _digests(folder, names), strict=True))
    (folder / FILE).write_text("".join(lines), encoding="utf-8")


def check_checksums(folder: Path, needed: list[str]) -> None:
    """Checks every file that the folder's list names, which must include those `needed`. Without a list it passes."""
    if not (folder / FILE).exists():
        return
    with reading(folder / FILE):
        listed = {line[66:]: line[:64] for line in (folder / FILE).read_text(encoding="utf-8-sig").splitlines() if line}
        if missing := [name for name in needed if name not in listed]:
            raise InputError(f"it is damaged: it does not list {missing[0]}")
        if outside := [name for name in listed if Path(name).is_absolute() or ".." in Path(name).parts]:
            raise InputError(f"it names a file outside its folder: {outside[0]}")
    for (name, expected), digest in zip(listed.items(), _digests(folder, list(listed)), strict=True):
        if digest != expected:
            raise InputError(
                f"{folder / name} is damaged: its checksum is not the one in {FILE}. "
                f"Export it again, or remove {FILE} if the change is meant"
            )


def _digests(folder: Path, names: list[str]) -> list[str]:
    def digest(name: str) -> str:
        with reading(folder / name), (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(digest, names))

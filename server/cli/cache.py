"""`hloserve cache`."""

import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from hloserve.model.errors import InputError


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Empty it first. Servers that run are not disturbed.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List or clear the disk cache of compiled programs and packed weights.

    HLOSERVE_CACHE names its folder, and HLOSERVE_CACHE_SIZE its limit.
    """
    from hlo.compile.cache import cache_folder, trim_folder
    from hlo.export.cached import trim_bundles

    folder = cache_folder()
    try:
        if clear and folder and folder.exists():
            trim_folder(folder, limit=0)
            trim_bundles(folder, limit=0)
        record = _record(folder)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error
    typer.echo(json.dumps(record, indent=2) if as_json else _describe(record))


def _record(folder: Path | None) -> dict[str, Any]:
    from hlo.compile.cache import MAX_BYTES, own_files
    from hlo.export.cached import own_bundles
    from server.engine.startup.mapped_weights import read_link

    files = own_files(folder) if folder and folder.exists() else {}
    bundles = own_bundles(folder) if folder and folder.exists() else {}
    links = [link for file in files if file.suffix == ".link" and (link := read_link(file))]
    weights = [
        {
            "file": file.name,
            "bytes": status.st_size,
            "used": datetime.fromtimestamp(status.st_mtime).astimezone().isoformat(timespec="seconds"),
            "models": list(dict.fromkeys(link.model for link in links if link.file == file.name)),
        }
        for file, status in files.items()
        if file.suffix == ".weights"
    ]
    return {
        "folder": folder and str(folder),
        "limit": MAX_BYTES,
        "bytes": sum(status.st_size for status in files.values()),
        "files": len(files),
        "weights": weights,
        "bundles": [{"folder": str(bundle), "bytes": size} for bundle, size in bundles.items()],
    }


def _describe(record: dict[str, Any]) -> str:
    from rich.filesize import decimal

    if not record["folder"]:
        return "The disk cache is off, because HLOSERVE_CACHE is empty."
    lines = [f"{record['folder']} holds {decimal(record['bytes'])} of at most {decimal(record['limit'])}"]
    for each in record["weights"]:
        models, day = ", ".join(each["models"]) or "a decoder", datetime.fromisoformat(each["used"]).date()
        lines.append(f"{decimal(each['bytes']):>10}  the weights of {models}, last used on {day}")
    if rest := record["bytes"] - sum(each["bytes"] for each in record["weights"]):
        lines.append(f"{decimal(rest):>10}  compiled programs and tuned modules")
    for each in record["bundles"]:
        lines.append(f"{decimal(each['bytes']):>10}  beside those, the exported bundle {each['folder']}")
    return "\n".join(lines)

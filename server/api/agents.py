"""What coding agents send for their makers' services, and what a local model is given in its place."""

import logging
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from pydantic import BeforeValidator

logger = logging.getLogger("hloserve")

# An agent sends a result again with every later request, so to refuse an image in one would end its conversation.
UNSEEN = "[The tool returned an image or a file here, which you cannot see.]"
MAX_DECLARED_TOOLS = 2048  # Most of them may be deferred.

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def without_billing_line(system_text: str) -> str:
    """A part of a system prompt without Claude Code's first line. That changes, so no page after it could be reused."""
    return _BILLING_LINE.sub("", system_text)


def found_text(names: Iterable[str]) -> str:
    """The result of a search for tools, as the model reads it. Their definitions are with those of the others."""
    return f"These tools can now be called: {', '.join(names) or 'none'}"


def without_hosted(types: str) -> BeforeValidator:
    """Filters a list of tools, or of their calls: the provider itself runs those whose type matches this pattern."""

    def is_kept(item: Any) -> bool:
        type = item.get("type") if isinstance(item, dict) else None
        if is_hosted := isinstance(type, str) and re.fullmatch(types, type):
            _log_once(is_hosted[0][:80])
        return not is_hosted

    return BeforeValidator(lambda items: list(filter(is_kept, items)) if isinstance(items, list) else items)


@lru_cache(256)
def _log_once(type: str) -> None:
    logger.info("Leaving out %a in this and later requests: this server runs no tools itself.", type)

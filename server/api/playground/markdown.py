"""A model's answer as HTML. HTML that the model writes stays text, and nothing in the result loads anything."""

import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.renderer import RendererHTML
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_LETTER = r"[^\W\u0530-\U0010ffff]"  # Of the scripts that formulas use. Chinese has emphasis in the middle of a line.
# CommonMark reads these as emphasis and drops the marks, as in 2**3 + 4**2, a*(b+c)*d and __init__.
_NOT_EMPHASIS = re.compile(rf"(?:(?<={_LETTER})|(?<=[)\]]))\*+(?={_LETTER}|[(\[])|__[a-z]\w*__")


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802 (the library's name)
        return url.lower().startswith(("http://", "https://"))


class _Renderer(RendererHTML):
    """Each method writes the tokens of its name."""

    def link_open(self, tokens: Sequence[Token], index: int, *_: object) -> str:
        return _link(str(tokens[index].attrs["href"]))

    def image(self, tokens: Sequence[Token], index: int, *_: object) -> str:
        address = str(tokens[index].attrs["src"])
        return f"{_link(address)}{escapeHtml(tokens[index].content or address)}</a>"

    def fence(self, tokens: Sequence[Token], index: int, *_: object) -> str:
        language, code = escapeHtml(tokens[index].info), escapeHtml(tokens[index].content.removesuffix("\n"))
        header = f"<header><small>{language}</small></header>"
        return f'<div class="code" dir="ltr">{header}<pre><code>{code}</code></pre></div>'

    def code_block(self, tokens: Sequence[Token], index: int, *_: object) -> str:
        return self.fence(tokens, index)


def _link(address: str) -> str:
    return f'<a href="{escapeHtml(address)}" target="_blank" rel="noreferrer">'


def _keep_operators(state: StateInline, silent: bool) -> bool:
    if not (found := _NOT_EMPHASIS.match(state.src, state.pos)) or found.end() > state.posMax:
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _set_attributes(state: StateCore) -> None:
    """Lets each block take its direction from its text. A cell's alignment becomes a class, since styles are barred."""
    for token in state.tokens:
        # A browser skips what has a direction of its own when it looks for that of the block around it.
        if token.nesting == 1 and not token.level:
            token.attrs["dir"] = "auto"
        if style := token.attrs.pop("style", None):
            token.attrs["class"] = str(style).removeprefix("text-align:")


_MARKDOWN = _Markdown("js-default", {"breaks": True, "maxNesting": 20}, renderer_cls=_Renderer)
_MARKDOWN.disable("reference")  # Models list their sources as "[1]: URL", and that would vanish.
_MARKDOWN.inline.ruler.before("emphasis", "operators", _keep_operators)
_MARKDOWN.core.ruler.push("attributes", _set_attributes)


def to_html(text: str) -> str:
    return _MARKDOWN.render(text)

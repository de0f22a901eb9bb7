"""The tools of a request to OpenAI's Responses API. To the model each is a function, with its namespace in its name."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from server.api.agents import MAX_DECLARED_TOOLS, without_hosted
from server.api.body import Body, Items, ToolName
from server.api.openai.chat import Function
from server.chat.conversation import Tool
from server.chat.text_tools import TextInput

SEARCH = "tool_search"
HOSTED = "web_search|file_search|code_interpreter|image_generation|mcp|programmatic_tool_calling|clock"


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class FunctionTool(Function):
    type: Literal["function"]
    defer_loading: bool | None = None


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Body):
    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: InputFormat | None = None
    defer_loading: bool | None = None

    def tool(self) -> Tool:
        text = TextInput(self.format.syntax, self.format.definition or "") if self.format else TextInput()
        return Tool.for_text(self.name, self.description, text)


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: Annotated[
        Items[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]], Field(max_length=MAX_DECLARED_TOOLS)
    ]


class ToolSearch(Body):
    """The client's own search for deferred tools."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: dict[str, Any] | None = None


def _marking_hosted_search(tools: Any) -> Any:
    """Gives a search that the server should run a type of its own, by which it is left out."""

    def marked(tool: Any) -> Any:
        is_hosted = isinstance(tool, dict) and tool.get("type") == SEARCH and tool.get("execution") != "client"
        return {"type": f"hosted {SEARCH}"} if is_hosted else tool

    return list(map(marked, tools)) if isinstance(tools, list) else tools


Declared = FunctionTool | CustomTool | Namespace | ToolSearch
Tools = Annotated[
    Items[Annotated[Declared, Field(discriminator="type")]],
    Field(max_length=MAX_DECLARED_TOOLS),
    without_hosted(rf"({HOSTED})\w*|hosted {SEARCH}"),
    BeforeValidator(_marking_hosted_search),
]


class Offer(NamedTuple):
    """A tool as the model sees it, and how the protocol names a call to it."""

    tool: Tool
    type: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None
    is_deferred: bool = False


def offers(declared: Iterable[Declared]) -> Iterator[Offer]:
    for each in declared:
        if isinstance(each, ToolSearch):
            yield Offer(Tool(SEARCH, each.description, each.parameters), each.type, SEARCH)
        elif isinstance(each, Namespace):
            for member in offers(each.tools):
                tool = member.tool.renamed(full_name(each.name, member.name), each.description)
                yield member._replace(tool=tool, namespace=each.name)
        else:
            yield Offer(each.tool(), each.type, each.name, is_deferred=bool(each.defer_loading))

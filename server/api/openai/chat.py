"""/v1/chat/completions."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import fastapi
from pydantic import Field

from hloserve.checkpoints.tokenizer import Tokenizer
from server.api.agents import without_billing_line
from server.api.body import MAX_LOGPROBS, MAX_TOOLS, Body, Items, ToolName
from server.api.call import MAY_STREAM, Call, Json
from server.api.errors import FieldError
from server.api.openai.common import CommonBody, TokenLimit, finish_reason, respond, token_name
from server.api.preparing import prepare_turn
from server.api.service import ReadyModels
from server.chat.conversation import Conversation, Message, Tool, ToolCall, ToolMode, callable_tools, effort_variables
from server.chat.reply import Event, Reply
from server.chat.text_tools import TextInput, as_arguments
from server.engine.request import NO_TOKEN, Token

router = fastapi.APIRouter(prefix="/v1", tags=["OpenAI"])


class TextPart(Body):
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""


class CalledFunction(Body):
    name: str
    arguments: str


class CalledCustom(Body):
    name: str
    input: str


class ChatToolCall(Body):
    id: str | None = None
    type: Literal["function", "custom"] | None = None
    function: CalledFunction | None = None
    custom: CalledCustom | None = None

    def call(self) -> ToolCall:
        if self.custom:
            return ToolCall(self.id or "", self.custom.name, as_arguments(self.custom.input))
        if not self.function:
            raise FieldError("messages", "each of tool_calls needs a function or custom", "missing_required_parameter")
        return ToolCall(self.id or "", self.function.name, self.function.arguments)


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # Its name in some clients.
    name: str | None = None
    tool_calls: Items[ChatToolCall] | None = None
    tool_call_id: str | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"audio": (), "function_call": ()}

    def message(self) -> Message:
        content = self.content or ""
        texts = [content] if isinstance(content, str) else [part.text + part.refusal for part in content]
        role = "system" if self.role == "developer" else self.role
        return Message(
            role=role,
            content="".join(map(without_billing_line, texts) if role == "system" else texts),
            reasoning=self.reasoning_content or self.reasoning or "",
            calls=tuple(each.call() for each in self.tool_calls or ()),
            call_id=self.tool_call_id,
            name=self.name,
        )


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class CustomGrammar(Body):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomFormat(Body):
    type: Literal["text", "grammar"]
    grammar: CustomGrammar | None = None


class Custom(Body):
    name: ToolName
    description: str | None = None
    format: CustomFormat | None = None

    def tool(self) -> Tool:
        grammar = self.format.grammar if self.format else None
        text = TextInput(grammar.syntax, grammar.definition) if grammar else TextInput()
        return Tool.for_text(self.name, self.description, text)


class ChatTool(Body):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def tool(self) -> Tool:
        if not (definition := self.custom if self.type == "custom" else self.function):
            raise FieldError("tools", f"tools: a tool of this type needs {self.type}", "missing_required_parameter")
        return definition.tool()


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Items[ChatTool]


class ChatToolChoice(Body):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None


class ChatBody(CommonBody):
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    tools: Annotated[Items[ChatTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolMode | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Items[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **CommonBody.unsupported,
        "add_special_tokens": (False,),
        "audio": (),
        "best_of": (1,),
        "chat_template": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"], []),
        "web_search_options": (),
    }

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def conversation(self) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            raise FieldError("continue_final_message", "continue_final_message excludes add_generation_prompt")
        mode, names = self._tool_choice()
        is_named = isinstance(self.tool_choice, ChatToolChoice) and bool(
            self.tool_choice.function or self.tool_choice.custom
        )
        documents = {"documents": self.documents} if self.documents else {}
        return Conversation(
            messages=[each.message() for each in self.messages],
            tools=callable_tools([each.tool() for each in self.tools or ()], mode, names),
            requires_call=mode == "required",
            allows_several_calls=self.parallel_tool_calls is not False and not is_named,
            output_format=self.output_format(),
            variables=effort_variables(self.reasoning_effort) | documents | (self.chat_template_kwargs or {}),
            opens_reply=self.add_generation_prompt is not False,
            continues_last=bool(self.continue_final_message),
        )

    def _tool_choice(self) -> tuple[ToolMode, list[str] | None]:
        choice = self.tool_choice or "auto"
        if isinstance(choice, str):
            return choice, None
        if named := choice.function or choice.custom:
            return "required", [named.name]
        if not choice.allowed_tools:
            raise FieldError("tool_choice", "tool_choice needs a function or allowed_tools")
        return choice.allowed_tools.mode, [each.tool().name for each in choice.allowed_tools.tools]


class _Choice:
    """Writes one choice of a chat completion, whole or chunk by chunk."""

    def __init__(self, tokenizer: Tokenizer, reply: Reply, *, streaming: bool, is_opened: bool) -> None:
        self._tokenizer, self._reply, self._streaming = tokenizer, reply, streaming
        self._role = {} if is_opened else {"role": "assistant"}  # For the first chunk only.
        self._calls_begun = 0

    @property
    def reasoning_tokens(self) -> int:
        return self._reply.reasoning_tokens

    def describe(self, call: Call, index: int, tokens: Sequence[Token]) -> Json:
        events = [event for token in tokens for event in call.read(self._reply, token, index)]
        message, self._role = self._role | self._message(events), {}
        reason, logprobs = finish_reason(tokens[-1]), None
        if self._reply.has_calls and tokens[-1].finish_reason == "eos_token":
            reason = "tool_calls"
        if call.generations[index].request.logprobs is not None:
            shown = [token for token in tokens if token.finish_reason != "eos_token" and token is not NO_TOKEN]
            logprobs = {"content": [self._scored(token) for token in shown], "refusal": None}
        return {"delta" if self._streaming else "message": message, "logprobs": logprobs, "finish_reason": reason}

    def _message(self, events: Sequence[Event]) -> Json:
        """A chunk's delta. Given all the events, that is the whole message."""
        texts = {"text": "", "reasoning": ""}
        calls: dict[int, Json] = {}
        for type, block, text in events:
            kind, key = ("custom", "input") if block.takes_text else ("function", "arguments")
            if block.kind != "call":
                texts[block.kind] += text
            elif type == "start":
                calls[self._calls_begun] = {"id": f"call_{block.id}", "type": kind, kind: {"name": block.name, key: ""}}
                self._calls_begun += 1
            elif text:
                calls.setdefault(self._calls_begun - 1, {kind: {key: ""}})[kind][key] += text
        message: Json = {"content": texts["text"] or (None if calls or texts["reasoning"] else "")}
        if texts["reasoning"]:
            message["reasoning_content"] = texts["reasoning"]
        if calls:
            message["tool_calls"] = [{"index": at} | each if self._streaming else each for at, each in calls.items()]
        return message

    def _scored(self, token: Token) -> Json:
        def entry(id: int, logprob: float | None) -> Json:
            return {
                "token": token_name(self._tokenizer, id),
                "bytes": list(self._tokenizer.token_bytes(id)),
                "logprob": logprob,
            }

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*each) for each in token.likeliest]}


@router.post("/chat/completions", responses=MAY_STREAM)
async def chat_completions(body: ChatBody, models: ReadyModels, http: fastapi.Request) -> fastapi.Response:
    if body.top_logprobs and not body.logprobs:
        raise FieldError("top_logprobs", "top_logprobs needs logprobs to be true")
    model, streaming = models.choose(body.model), bool(body.stream)
    turn = await prepare_turn(model, body.conversation())
    requests = body.requests(model.engine, turn.prompt, logprobs=(body.top_logprobs or 0) if body.logprobs else None)
    call = Call(http, model, [turn.complete(each) for each in requests], senders=[body], streaming=streaming)
    # OpenAI's client counts the scores in a later choice's first chunk twice, so that chunk must have none.
    is_opened = streaming and len(requests) > 1
    opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
    choices = [
        _Choice(model.engine.tokenizer, turn.new_reply(), streaming=streaming, is_opened=is_opened) for _ in requests
    ]
    kind = "chat.completion.chunk" if streaming else "chat.completion"
    return await respond(call, body, choices, id_prefix="chatcmpl", kind=kind, opening=opening if is_opened else None)

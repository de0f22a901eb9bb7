"""The Lark grammar of a reply: its thinking, then an answer in the asked format or calls in the model's own."""

import json
from collections.abc import Mapping, Sequence

from hloserve.model.errors import InputError, about
from server.chat.argument_grammar import arguments_rule
from server.chat.call_format import CallFormat
from server.chat.conversation import Conversation, OutputFormat, Tool
from server.chat.frames import Frames, channel_of
from server.chat.lark_rules import SPACE, Rules
from server.chat.sections import Layout
from server.engine.sampling.grammar import Grammar, GrammarCompiler, check_size, regex_rule
from server.engine.sampling.schemas import Schema, json_rule, simplified


def output_grammar(compiler: GrammarCompiler, output: OutputFormat) -> Grammar:
    """The grammar of a plain completion, which has no thinking and no calls."""
    return compiler.from_lark(f"start: {_answer_rule(compiler, output)}")


def tool_schemas(compiler: GrammarCompiler, tools: Sequence[Tool]) -> dict[str, Schema]:
    """The schema that each tool's arguments are held to."""
    wanted = {}
    for tool in tools:
        with about(f"the parameters of {tool.name}"):
            parameters = tool.text.enforced() if tool.text else tool.parameters
            wanted[tool.name] = simplified((parameters or {"additionalProperties": False}) | {"type": "object"})
    check_size(json.dumps(wanted))
    schemas = {}
    for tool in tools:
        try:
            with about(f"the parameters of {tool.name}"):
                schemas[tool.name] = compiler.enforceable(wanted[tool.name], is_strict=tool.is_strict)
        except InputError:
            if tool.is_strict:
                raise
            schemas[tool.name] = {"type": "object"}
    return schemas


def reply_grammar(
    compiler: GrammarCompiler,
    conversation: Conversation,
    layout: Layout,
    formats: Sequence[CallFormat],
    schemas: Mapping[str, Schema],
) -> Grammar:
    rules = Rules(compiler.vocabulary)
    calls = " | ".join(_calls(rules, format, schemas, conversation.allows_several_calls) for format in formats)
    if not conversation.requires_call and not conversation.output_format:
        return compiler.from_lark(rules.grammar(calls), layout.new_trigger)
    answer = ""
    if conversation.output_format and not conversation.requires_call:
        answer = rules.add(_answer_rule(compiler, conversation.output_format))
    if layout.frames:
        return compiler.from_lark(rules.grammar(_framed(rules, layout, layout.frames, formats, calls, answer)))
    return compiler.from_lark(
        rules.grammar(f"{_thinking(rules, layout)} ({' | '.join(filter(None, [calls, answer]))})")
    )


def _answer_rule(compiler: GrammarCompiler, output: OutputFormat) -> str:
    if output.regex is not None:
        return regex_rule(output.regex)
    return json_rule(compiler.enforceable(output.schema, is_strict=output.is_strict), is_strict=output.is_strict)


def _thinking(rules: Rules, layout: Layout) -> str:
    """What may come before the answer or the calls."""
    space = SPACE if layout.starts_with_space else ""
    if not layout.thinking or layout.start not in ("start", "reasoning"):
        return space
    rest = f"{rules.text_until(layout.thinking.closing)} {SPACE}"
    return rest if layout.start == "reasoning" else f"{space} ({rules.literal(layout.thinking.opening)} {rest})?"


def _framed(
    rules: Rules, layout: Layout, frames: Frames, formats: Sequence[CallFormat], calls: str, answer: str
) -> str:
    """A message with a thought, and then one with the answer or a call."""
    if calls:
        channel = channel_of(formats[0])
        calls = f"({rules.literal(channel)})? {SPACE} ({calls})" if channel else f"{SPACE} ({calls})"
    if layout.start == "text":  # The prompt ends inside the answer.
        return " | ".join(filter(None, [calls and f"{rules.literal(frames.separator)} {calls}", answer]))
    thought = f"{rules.literal(frames.thought_header + frames.body)} {rules.text_until(frames.separator)}"
    answer = answer and f"{rules.literal(frames.answer_header + frames.body)} {answer}"
    return f"({thought})? ({' | '.join(filter(None, [calls, answer]))})"


def _calls(rules: Rules, format: CallFormat, schemas: Mapping[str, Schema], allows_several: bool) -> str:
    quote = '"' if format.opening.endswith('"') else ""  # It belongs to the name's lexeme.
    call = rules.add(
        " | ".join(
            f"{rules.loosely(quote + name + format.middle)} {arguments_rule(rules, format.syntax, schema)}"
            for name, schema in schemas.items()
        )
    )
    more = ""
    if allows_several and format.between is not None:
        more = f"({rules.loosely(format.between.removesuffix(quote))} {call})*"
    closing = rules.loosely(format.closing).removesuffix(SPACE)
    return rules.add(f"{rules.loosely(format.opening.removesuffix(quote))} {call} {more} {closing}")

"""Each format of calls and thinking, from the prompt through the grammar to the reply, with no model."""

import ast
import json
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hloserve.checkpoints.tokenizer import Tokenizer
from server.chat.conversation import Conversation, Message, OutputFormat, Tool, ToolCall, effort_variables
from server.chat.turn import Chat, Turn
from server.engine.request import Request, Token
from server.engine.sampling.detokeniser import Detokeniser
from server.engine.sampling.grammar import Constraint, GrammarCompiler
from tests.server import dialects
from tests.server.dialects import CALLS, CHANNELS, DIALECTS, JSON, NEXT, PYTHON, TAGS_FOR_QUOTES
from tests.server.scripted import TAGGED_JSON, template

QUESTION = Message("user", "Weather?")
TOOLS = [Tool(name, parameters=schema) for name, schema in dialects.SCHEMAS.items()]
THOUGHT = ("reasoning", "So.")
each_dialect = pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)


class RefusedError(Exception):
    """The grammar does not allow a token."""


@cache
def vocabulary():
    backend = dialects.dialect_tokenizer().backend_tokenizer
    tokenizer = Tokenizer(backend, frozenset(map(backend.token_to_id, dialects.END_TOKENS)))
    return tokenizer, GrammarCompiler(tokenizer)


@cache
def chat_of(chat_template):
    tokenizer, grammars = vocabulary()
    tokenizer = replace(tokenizer, chat_template=chat_template)

    def encode(text, is_templated):
        return tokenizer.encode(text, add_special_tokens=False)

    return Chat(SimpleNamespace(tokenizer=tokenizer, grammars=grammars, encode=encode))


def prompt_of(chat_template, *messages, **fields):
    return chat_of(chat_template).render(Conversation(messages=[QUESTION, *messages], **fields))


def read(dialect, output, *, limit=3000, random=None, **fields):
    """The blocks of a reply, as the engine would deliver it. After `output`, the model writes at random."""
    chat = chat_of(dialect.template)
    turn, tokenizer = Turn(chat, Conversation(**{"messages": [QUESTION], "tools": TOOLS} | fields)), vocabulary()[0]
    if turn.needs_grammar:
        turn.compile_grammar()
    request, reply = turn.complete(Request(prompt=turn.prompt, max_new_tokens=limit)), turn.new_reply()
    constraint, detokeniser = request.grammar and Constraint(request.grammar), Detokeniser((), keep_stop=False)
    script, written, reason = tokenizer.encode(output, add_special_tokens=False), [], None
    while not reason:
        allowed = constraint and constraint.allowed(tokenizer.size)
        token = request.steer(written) if request.steer else None
        if token is None:
            token = script.pop(0) if script else random(allowed)
        if allowed is not None and not allowed[token]:
            raise RefusedError("".join(map(tokenizer.token_text, [*written, token])))
        written.append(token)
        reason = "eos_token" if token in tokenizer.end_ids else "length" if len(written) == limit else None
        is_hidden = reason == "eos_token" or (tokenizer.is_special(token) and token not in request.shown_ids)
        piece = b"" if is_hidden else tokenizer.token_bytes(token)
        if constraint and not reason:
            constraint.advance(token, piece)
        text = detokeniser.add(piece, is_last=bool(reason))
        list(reply.add(Token(token, text, None, reason), is_constrained=bool(constraint and constraint.is_engaged)))
    return [(block.name or block.kind, block.text) for block in reply.blocks]


def as_json(calls):
    return [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]


def thinking(dialect):
    """The output and the blocks with which a reply starts."""
    return (dialect.thought, [THOUGHT]) if dialect.thought else ("", [])


@each_dialect
@pytest.mark.parametrize("requires_call", [False, True])
def test_calls_are_read(dialect, requires_call):
    (start, blocks), count = thinking(dialect), 2 if dialect.second else 1
    found = read(dialect, start + dialect.calls(count) + dialect.end, requires_call=requires_call)
    assert found == [*blocks, *as_json(CALLS[:count])]


@each_dialect
def test_text_is_read_alone_before_calls_and_in_a_format(dialect):
    start, blocks = thinking(dialect)
    for tools in ([], TOOLS):
        assert read(dialect, f"{start}{dialect.answer}</s>", tools=tools) == [*blocks, ("text", "Fine.")]
        output = start + dialect.answer.replace("Fine.", '{"a": 1}</s>')
        found = read(dialect, output, tools=tools, output_format=OutputFormat({"type": "object"}))
        assert found == [*blocks, ("text", '{"a": 1}')]
    found = read(dialect, start + dialect.preface + dialect.calls(1) + dialect.end)
    assert found == [*blocks, ("text", "Hm."), *as_json(CALLS[:1])]


@each_dialect
def test_the_grammar_refuses_what_does_not_fit(dialect):
    start, call = thinking(dialect)[0], dialect.calls(1)
    wrong = [call.replace("-1.5", "[]"), call.replace("text", "test")]
    for output in [*wrong, *([dialect.calls(2)] if dialect.second else [])]:
        with pytest.raises(RefusedError):
            read(dialect, start + output + dialect.end, allows_several_calls=False)
    with pytest.raises(RefusedError):
        read(dialect, f"{start}{dialect.answer}</s>", requires_call=True)


@each_dialect
def test_calls_and_results_go_back_in_the_models_own_format(dialect):
    calls = tuple(ToolCall(f"id{index}", *each) for index, each in enumerate(as_json(CALLS)))
    results = [Message("tool", f"Result{index}", call_id=f"id{index}") for index in range(2)]
    prompt = prompt_of(dialect.template, Message("assistant", "Hm.", "So.", calls), *results, tools=TOOLS)
    opening = dialect.first[: dialect.first.index("get_it") + 6].replace("<|channel|>commentary", "")
    assert 0 < prompt.index(opening) < prompt.index("東京") < prompt.index("Result0") < prompt.index("Result1")
    assert "<tool_response>Result" not in prompt

    cut_off = Message("assistant", calls=(ToolCall("id0", "get_it", '{"code": "007", "text": "a'),))
    assert "007" in prompt_of(dialect.template, cut_off, results[0], tools=TOOLS)


@pytest.mark.slow
@each_dialect
@pytest.mark.parametrize("requires_call", [False, True])
def test_a_reply_that_is_cut_off_anywhere_is_a_start_of_the_whole(dialect, requires_call):
    start, blocks = thinking(dialect)
    output, whole = start + dialect.calls(1), [*blocks, *as_json(CALLS[:1])]
    for limit in range(1, len(vocabulary()[0].encode(output, add_special_tokens=False)) + 1):
        found = read(dialect, output, limit=limit, requires_call=requires_call)
        for (name, text), (whole_name, whole_text) in zip(found, whole[: len(found)], strict=True):
            assert (name, whole_text.startswith(text.rstrip("\ufffd\n"))) == (whole_name, True), found


AWKWARD = {
    "type": "object",
    "properties": {
        "tree": {"$ref": "#/$defs/tree"},
        "Unit": {"$ref": "#/$defs/unit"},
        "a b": {"enum": ["it's", '"', None, True]},
        "a=b": {
            "type": "array",
            "items": {"type": "integer", "minimum": 3, "maximum": 70},
            "minItems": 2,
            "maxItems": 3,
        },
        "day": {"type": "string", "format": "date"},
        "id": {"type": "string", "pattern": "^[a-c]\\d$"},
        "map": {"type": "object", "properties": {"k": {"const": 1}}, "additionalProperties": {"type": "boolean"}},
        "maybe": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 3}, {"type": "null"}]},
        "pair": {"type": "array", "prefixItems": [{"type": "null"}, {"type": "boolean"}], "items": False},
        "text": {"type": "string"},
        "what": {},
    },
    "required": ["Unit", "id", "maybe"],
    "additionalProperties": False,
    "$defs": {
        "unit": {"type": "string", "enum": ["C", "F"]},
        "tree": {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}}, "additionalProperties": False},
    },
}


@each_dialect
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 40), marks=pytest.mark.slow)], ids=["one", "many"])
def test_a_model_that_writes_at_random_makes_valid_calls(dialect, seeds):
    tokenizer = vocabulary()[0]
    texts = [tokenizer.token_text(each) for each in range(tokenizer.size)]
    # Markup is likely, or few strings would ever end.
    weights = np.array([60.0 if text in "\"'\\,:[]{}()\n" or text[0] == "<" else 1.0 for text in texts])
    ending = tokenizer.encode("\n</parameter>\n", add_special_tokens=False)
    for seed in seeds:
        generator, queue = np.random.default_rng(seed), []

        def random(allowed, generator=generator, queue=queue):
            if not queue and generator.random() < 0.05:
                queue += ending
            if queue and allowed[queue[0]]:
                return queue.pop(0)
            queue.clear()
            return int(generator.choice(len(texts), p=weights * allowed / (weights * allowed).sum()))

        fields = {"tools": [Tool("f", parameters=AWKWARD)], "requires_call": True, "allows_several_calls": False}
        name, arguments = read(dialect, thinking(dialect)[0], random=random, limit=20_000, **fields)[-1]
        assert name == "f"
        jsonschema.validate(json.loads(arguments), AWKWARD)


PIECES = st.sampled_from(['"', "'", "\\", "{", ")", "\n", "\x01", " ", "é", "😀", '<|"', "None", ",", "a"])
TEXTS = st.lists(PIECES, max_size=5).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b c", "é"]), inner),
    max_leaves=6,
)


@pytest.mark.slow
@settings(derandomize=True, max_examples=300, database=None, deadline=None)
@given(VALUES)
def test_any_literal_is_read_as_python_or_the_template_means_it(value):
    tools = [Tool("f", parameters={"properties": {"x": {}}})]
    ((_, found),) = read(PYTHON, f"<|tool_call_start|>[f(x={value!r}){PYTHON.closing}</s>", tools=tools)
    assert json.loads(found) == {"x": ast.literal_eval(repr(value))}

    call = Message("assistant", calls=(ToolCall("id", "f", json.dumps({"x": value})),))
    output = prompt_of(TAGS_FOR_QUOTES.template, call).partition("assistant\n")[2]
    ((_, found),) = read(TAGS_FOR_QUOTES, output, tools=tools)
    assert json.loads(found) == {"x": value}


def test_python_that_is_no_literal_is_refused():
    with pytest.raises(RefusedError):
        read(PYTHON, "<|tool_call_start|>[get_it(text=str(1))]<|tool_call_end|></s>")


@pytest.mark.parametrize("length", [1024, 100_000])
def test_a_long_string_is_held_to_its_length_with_or_without_quotes(length):
    tools = [Tool("f", parameters={"properties": {"x": {"type": "string", "maxLength": length}}})]
    value = "a" if length == 1024 else '"a"'
    output = f"</think><tool_call>\n<function=f>\n<parameter=x>\n{value}\n</parameter>\n</function>\n</tool_call></s>"
    assert read(dialects.XML, output, tools=tools) == [("f", '{"x": "a"}')]


def test_arguments_come_sorted_if_the_template_sorts_them():
    tools = [Tool("f", parameters={"properties": {"b": {}, "a": {}}, "required": ["b", "a"]})]
    found = read(TAGS_FOR_QUOTES, "<|tool_call>call:f{a:1,b:2}<tool_call|></s>", tools=tools)
    assert found == [("f", '{"a": 1, "b": 2}')]


def test_an_answer_may_start_with_a_tools_name():
    assert read(dialects.NAME_AS_METADATA, "\nget it</s>") == [("text", "get it")]


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.get_it<|channel|>commentary json",
        " to=functions.get_it<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.get_it json",
        "<|channel|>commentary to=functions.get_it",
    ],
)
@pytest.mark.parametrize("requires_call", [False, True])
def test_a_header_has_its_fields_in_any_order(header, requires_call):
    assert read(CHANNELS, f"{header}<|message|>{JSON}<|call|>", requires_call=requires_call) == as_json(CALLS[:1])


def test_only_a_header_starts_a_call_and_none_is_needed_for_an_answer():
    text = "Write to=functions.get"
    output = f"{CHANNELS.thought * 2}<|channel|>final <|constrain|>json<|message|>{text}<|return|>"
    assert read(CHANNELS, output) == [("reasoning", "So.\n\nSo."), ("text", text)]
    assert read(CHANNELS, "to be</s>") == [("text", "to be")]


def test_a_framed_answer_can_be_continued():
    fields = {"messages": [QUESTION, Message("assistant", "It")], "continues_last": True}
    assert read(CHANNELS, " rains.<|return|>", **fields) == [("text", " rains.")]
    assert read(CHANNELS, f"{NEXT}{CHANNELS.first}<|call|>", requires_call=True, **fields) == as_json(CALLS[:1])


def test_a_budget_ends_a_framed_thought():
    start = "<|channel|>analysis<|message|>So."
    budget = len(vocabulary()[0].encode(start, add_special_tokens=False))
    assert read(CHANNELS, f"{start}Fine.</s>", tools=[], thinking_budget=budget) == [THOUGHT, ("text", "Fine.")]
    found = read(CHANNELS, f"{start}{CHANNELS.first}<|call|>", thinking_budget=budget, requires_call=True)
    assert found == [THOUGHT, *as_json(CALLS[:1])]


def test_each_call_is_followed_by_its_result_if_a_message_holds_one():
    calls = tuple(ToolCall(name, name, "{}") for name in ("first", "second"))
    results = [Message("tool", f"of {name}", call_id=name) for name in ("second", "first")]
    prompt = prompt_of(CHANNELS.template, Message("assistant", "Hm.", "So.", calls), *results)
    order = ["So.\n\nHm.", "functions.second", "of second", "functions.first", "of first"]
    assert sorted(order, key=prompt.index) == order


@pytest.mark.parametrize(
    ("effort", "written"), [(None, "medium"), ("none", "low"), ("high", "high"), ("xhigh", "high")]
)
def test_an_effort_becomes_one_that_the_model_knows(effort, written):
    assert prompt_of(CHANNELS.template, variables=effort_variables(effort)).startswith(f"Effort: {written} ")


def test_thinking_is_switched_off_by_a_command_if_nothing_else_does_it():
    source = template(TAGGED_JSON, opening="<think>{{ '</think>' if '/no_think' in messages[-1].content }}")
    assert prompt_of(source, variables=effort_variables("none")).endswith("<think></think>")
    assert prompt_of(source, variables=effort_variables("low")).endswith("<think>")

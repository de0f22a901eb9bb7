"""Learns a chat template's conventions by rendering sample conversations and reading what it made of them.

A model was trained on its template's output, so the way that the template writes an earlier tool call or thought is
the way that the model will write the next. No model family is known here by name.
"""

from dataclasses import dataclass, replace

from hloserve.checkpoints.tokenizer import Tokenizer
from server.chat.call_format import BARE, CALL_ID, COMMON, CallFormat
from server.chat.call_probing import described_formats, expected_shape, vocabulary_formats, written_format
from server.chat.frames import Frames, header_variants
from server.chat.message_shape import MessageShape
from server.chat.samples import ANSWER, NAME, QUESTION, SAMPLE, TOOLS, Template, calls
from server.chat.thinking_probing import ThinkingTags, off_command, reply_frames, thinking_tags


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What a template can write, and what its model will."""

    call_formats: tuple[CallFormat, ...]  # The template's own, then variants that are accepted from the model.
    shape: MessageShape
    thinking: ThinkingTags | None
    frames: Frames | None  # In place of the thinking's tags.
    off_command: str | None
    starts_with_space: bool  # Whether the model writes whitespace before its reply.
    writes_effort: bool  # Whether any reasoning effort goes into the prompt as it is.
    writes_system: bool
    writes_later_system: bool
    writes_tools: bool
    writes_calls: bool
    writes_text_before_calls: bool
    writes_results: bool
    needs_short_ids: bool


def probe(tokenizer: Tokenizer) -> Conventions:
    template = Template(tokenizer)
    shape = expected_shape(template)
    written = written_format(template, shape)
    with_tools = template.render([QUESTION], TOOLS)
    frames = reply_frames(template, written)
    thinking = None if frames else thinking_tags(template, shape)
    if written:
        formats = _variants(written, template, frames)
    else:
        formats = described_formats(with_tools) or (vocabulary_formats(template) if NAME in with_tools else ())

    system = {"role": "system", "content": SAMPLE}
    result = {"role": shape.result_role, "name": NAME, "tool_call_id": CALL_ID, "content": SAMPLE}
    as_result, as_user = (
        template.render([QUESTION, *(calls(shape, {}) if written else [ANSWER]), each], TOOLS)
        for each in (result, result | {"role": "user"})
    )
    preface = calls(shape, {}, content="Preface", reasoning_content="Thought")
    with_preface = template.render([QUESTION, *preface, result], TOOLS)
    return Conventions(
        call_formats=tuple(dict.fromkeys([*formats, *(() if written else COMMON), *(() if frames else BARE)])),
        shape=shape,
        thinking=thinking,
        frames=frames,
        off_command=off_command(template, thinking),
        starts_with_space=template.output(ANSWER).startswith("\n"),
        writes_effort=SAMPLE in template.render([QUESTION], reasoning_effort=SAMPLE),
        writes_system=SAMPLE in template.render([system, QUESTION]),
        writes_later_system=SAMPLE in template.render([QUESTION, ANSWER, system, QUESTION]),
        writes_tools=bool(formats) and NAME in with_tools,
        writes_calls=bool(written),
        writes_text_before_calls=bool(with_preface) and "Preface" not in with_preface.partition(SAMPLE)[2],
        # A result that looks just like a user's message would be answered as one.
        writes_results=SAMPLE in as_result and as_result != as_user,
        needs_short_ids=bool(written) and not template.reply(calls(shape, {}, id=f"call_{'0' * 24}")),
    )


def _variants(written: CallFormat, template: Template, frames: Frames | None) -> tuple[CallFormat, ...]:
    """The template's format, and the other ways in which a model writes the same."""
    if frames:
        type_tag = next((tag for tag in template.vocabulary_tags if "constrain" in tag), None)
        return header_variants(written, frames, type_tag)
    if not written.opening and written.between:  # After some text, the first call starts as a later one does.
        return written, replace(written, opening=written.between)
    return written, written.without_id()

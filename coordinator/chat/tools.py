"""Lists the tool-call format of each family of models, and detects a model's format from its chat template."""

from rapidmoe.coordinator.chat.channels import CHANNEL, CONSTRAIN, MESSAGE, RECIPIENT
from rapidmoe.coordinator.chat.json_calls import (
    CALL_BEGIN,
    CALL_END,
    CALLS_BEGIN,
    CALLS_END,
    KIMI_CALL_BEGIN,
    KIMI_CALL_END,
    KIMI_CALLS_BEGIN,
    KIMI_CALLS_END,
    KIMI_SEPARATOR,
    SEPARATOR,
    read_deepseek_call,
    read_harmony_call,
    read_json_calls,
    read_kimi_call,
)
from rapidmoe.coordinator.chat.past_calls import (
    with_fixed_length_ids,
    with_numbered_ids,
    with_one_call_per_message,
    with_results_in_call_order,
)
from rapidmoe.coordinator.chat.tag_calls import ArgumentTags, InlineCallReader, read_tagged_call
from rapidmoe.coordinator.chat.tool_format import ToolFormat

_JSON_CALL_PREFIX = '{"name": "%s", "arguments": '
_DEEPSEEK_MARKERS = (CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR)
_DSML = "｜DSML｜"  # This is one token, which stands inside each of the tags.


def _glm_format(template_sign: str, line_break: str) -> ToolFormat:
    """Returns GLM's format, which has `line_break` between the parts of a call."""
    tags = ArgumentTags(
        opener=f"<arg_key>%s</arg_key>{line_break}<arg_value>", closer="</arg_value>", line_break=line_break
    )
    return ToolFormat(
        template_signs=("<tool_call>", template_sign),
        openers=("<tool_call>",),
        call_prefix=f"%s{line_break}",
        call_suffix="</tool_call>",
        separator=f"{line_break}<tool_call>",
        inner_markers=("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        read_calls=InlineCallReader(call_opener="%s", tags=tags, call_closers=("</tool_call>",)),
        tags=tags,
        adapt_past_calls=with_results_in_call_order,
    )


def _invoke_format(
    *, template_signs: tuple[str, ...], outer_tag: str, invoke_tag: str, tags: ArgumentTags, inner_marker: str
) -> ToolFormat:
    """Returns a format in which one element, named `outer_tag`, holds an element named `invoke_tag` for each call."""
    call_opener = f'<{invoke_tag} name="%s">'
    return ToolFormat(
        template_signs=template_signs,
        openers=(f"<{outer_tag}>",),
        calls_prefix="\n",
        call_prefix=f"{call_opener}\n",
        call_suffix=f"</{invoke_tag}>\n",
        calls_suffix=f"</{outer_tag}>",
        inner_markers=(inner_marker,),
        read_calls=InlineCallReader(
            call_opener=call_opener, tags=tags, call_closers=(f"</{invoke_tag}>", f"</{outer_tag}>")
        ),
        start_without_opener=f'<{invoke_tag} name="',
        tags=tags,
        adapt_past_calls=with_results_in_call_order,
    )


def _dsml_format(outer_tag: str, no_arguments: str) -> ToolFormat:
    """Returns the format of DeepSeek-V3.2 or V4. `no_arguments` is as in `ArgumentTags`."""
    return _invoke_format(
        template_signs=(_DSML, f"{outer_tag}>"),
        outer_tag=_DSML + outer_tag,
        invoke_tag=f"{_DSML}invoke",
        tags=ArgumentTags(
            opener=f'<{_DSML}parameter name="%s" string="%b">',
            closer=f"</{_DSML}parameter>",
            line_break="\n",
            no_arguments=no_arguments,
        ),
        inner_marker=_DSML,
    )


# The first format that fits a template applies, so a format comes before any other whose signs its templates have too.
FORMATS = {
    # DeepSeek-V3 and R1 use this format. Their templates garble past calls from the second round on.
    "deepseek-v3": ToolFormat(
        template_signs=(CALLS_BEGIN, "```json"),
        openers=(CALLS_BEGIN,),
        call_prefix=f"{CALL_BEGIN}function{SEPARATOR}%s\n```json\n",
        call_suffix=f"\n```{CALL_END}",
        separator="\n",
        calls_suffix=CALLS_END,
        inner_markers=_DEEPSEEK_MARKERS,
        read_calls=read_deepseek_call,
        start_without_opener=CALL_BEGIN,
        past_calls_as_text=True,
    ),
    "deepseek-v3.1": ToolFormat(
        template_signs=(CALLS_BEGIN,),
        openers=(CALLS_BEGIN,),
        call_prefix=f"{CALL_BEGIN}%s{SEPARATOR}",
        call_suffix=CALL_END,
        calls_suffix=CALLS_END,
        inner_markers=_DEEPSEEK_MARKERS,
        read_calls=read_deepseek_call,
        start_without_opener=CALL_BEGIN,
        past_calls_as_text=True,
    ),
    "deepseek-v3.2": _dsml_format(outer_tag="function_calls", no_arguments=""),
    "deepseek-v4": _dsml_format(outer_tag="tool_calls", no_arguments="\n"),
    "kimi-k2": ToolFormat(
        template_signs=(KIMI_CALLS_BEGIN,),
        openers=(KIMI_CALLS_BEGIN,),
        call_prefix=f"{KIMI_CALL_BEGIN}functions.%s:%d{KIMI_SEPARATOR}",
        call_suffix=KIMI_CALL_END,
        calls_suffix=KIMI_CALLS_END,
        inner_markers=(KIMI_CALLS_END, KIMI_CALL_BEGIN, KIMI_CALL_END, KIMI_SEPARATOR),
        read_calls=read_kimi_call,
        start_without_opener=KIMI_CALL_BEGIN,
        adapt_past_calls=with_numbered_ids,
    ),
    # GLM-4.5 and 4.6 use the first of these two, and all later ones the second.
    "glm-4.5": _glm_format(template_sign="</arg_key>\n<arg_value>", line_break="\n"),
    "glm-4.7": _glm_format(template_sign="<arg_key>", line_break=""),
    "minimax-m2": _invoke_format(
        template_signs=("<minimax:tool_call>",),
        outer_tag="minimax:tool_call",
        invoke_tag="invoke",
        tags=ArgumentTags(opener='<parameter name="%s">', closer="</parameter>", line_break="\n"),
        inner_marker="</minimax:tool_call>",
    ),
    # gpt-oss uses this format, in which a call is a message with a recipient. `channels.py` describes the messages.
    "harmony": ToolFormat(
        template_signs=(f"{CHANNEL}analysis", "<|call|>"),
        openers=(RECIPIENT,),
        call_prefix=f"functions.%s{CHANNEL}commentary json{MESSAGE}",
        call_suffix="",
        inner_markers=(CHANNEL, CONSTRAIN, MESSAGE),
        read_calls=read_harmony_call,
        adapt_past_calls=with_one_call_per_message,
        needs_descriptions=True,
    ),
    # Qwen3.5 and 3.8 use this format too.
    "qwen3-coder": ToolFormat(
        template_signs=("<tool_call>", "<function="),
        openers=("<tool_call>",),
        calls_prefix="\n",
        call_prefix="<function=%s>\n",
        call_suffix="</function>\n</tool_call>",
        separator="\n<tool_call>\n",
        inner_markers=("</tool_call>",),
        read_calls=read_tagged_call,
        start_without_opener="<function=",
        tags=ArgumentTags(opener="<parameter=%s>\n", closer="\n</parameter>", line_break="\n"),
    ),
    # Granite 3's templates drop past calls.
    "granite": ToolFormat(
        template_signs=("<|tool_call|>",),
        openers=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 is told the first, and often writes the second.
        calls_prefix="[",
        call_prefix=_JSON_CALL_PREFIX,
        call_suffix="}",
        separator=", ",
        calls_suffix="]",
        inner_markers=("</tool_call>",),
        read_calls=read_json_calls,
        past_calls_as_text=True,
    ),
    "mistral": ToolFormat(
        template_signs=("[TOOL_CALLS]",),
        openers=("[TOOL_CALLS]",),
        calls_prefix=" [",
        call_prefix=_JSON_CALL_PREFIX,
        call_suffix="}",
        separator=", ",
        calls_suffix="]",
        inner_markers=("</tool_call>",),
        read_calls=read_json_calls,
        adapt_past_calls=with_fixed_length_ids,
    ),
    # Qwen2.5, Qwen3 and Granite 4 use this format.
    "hermes": ToolFormat(
        template_signs=("<tool_call>",),
        openers=("<tool_call>",),
        calls_prefix="\n",
        call_prefix=_JSON_CALL_PREFIX,
        call_suffix="}\n</tool_call>",
        separator="\n<tool_call>\n",
        inner_markers=("</tool_call>",),
        read_calls=read_json_calls,
    ),
}


def detect_format(template_source: str) -> ToolFormat | None:
    """Returns the format that a chat template uses, or None if it uses none of the known ones."""
    for tool_format in FORMATS.values():
        if all(sign in template_source for sign in tool_format.template_signs):
            return tool_format
    return None

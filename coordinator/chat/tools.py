"""Lists the tool-call format of each family of models, and detects a model's format from its chat template."""

from rapidmoe.coordinator.chat.json_calls import (
    CALL_BEGIN,
    CALL_END,
    CALLS_BEGIN,
    CALLS_END,
    SEPARATOR,
    read_deepseek_call,
    read_json_calls,
)
from rapidmoe.coordinator.chat.tag_calls import read_tagged_call
from rapidmoe.coordinator.chat.tool_format import ToolFormat

_JSON_CALL_PREFIX = '{"name": "%s", "arguments": '
_DEEPSEEK_MARKERS = (CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR)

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
    # Qwen3.5 uses this format too.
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
        tagged_arguments=True,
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
        fixed_length_ids=True,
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

"""Chats of Kimi, GLM, MiniMax, DeepSeek-V3.2 and V4, and gpt-oss, on short templates that behave like theirs."""

import re

import pytest

from rapidmoe.coordinator.chat.effort import template_effort
from rapidmoe.coordinator.http.anthropic_request import read_messages_request
from rapidmoe.coordinator.http.fields import RequestFields
from rapidmoe.tokenizer.chat_template import ChatTemplate
from rapidmoe.tokenizer.patterns import default_chat_template

from support import family_chat
from support.family_chat import Chat, prompt_text, vocabulary_of
from support.qwen35_chat import QUESTION, RESULT, TOOLS, calling, prompt_of, request_of

GLM = """{{ tools | tojson }}
{%- for m in messages %}{{ {'user': '<|user|>', 'tool': '<|observation|>'}.get(m.role, '<|assistant|>') }}
{%- if m.role == 'assistant' %}~<think>{{ m.reasoning_content }}</think>{% endif %}~{{ m.content }}
{%- for call in m.tool_calls %}~<tool_call>{{ call.function.name }}~{% for key, value in call.function.arguments | items
%}<arg_key>{{ key }}</arg_key>~<arg_value>{{ value }}</arg_value>~{% endfor %}</tool_call>{% endfor %}
{%- endfor %}<|assistant|>{% if enable_thinking is false %}~<think></think>{% endif %}"""
KIMI = """{{ tools | tojson }}
{%- for m in messages %}<|im_user|>{{ m.role }}<|im_middle|>
{%- if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}
{%- if m.role == 'tool' %}Return of {{ m.tool_call_id }} {% endif %}{{ m.content }}
{%- if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>{{ call.id -}}
<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor -%}
<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}<|im_user|>assistant<|im_middle|>"""
MINIMAX = """{{ tools | tojson }}
{%- for m in messages %}]~b]{{ m.role }}
{% if m.role == 'assistant' %}{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}{% endif %}{{ m.content }}
{%- if m.tool_calls %}{{ '\n' }}<minimax:tool_call>
{% for call in m.tool_calls %}
<invoke name="{{ call.function.name }}">
{% for key, value in call.function.arguments | items %}
<parameter name="{{ key }}">{{ value }}</parameter>
{% endfor %}
</invoke>
{% endfor %}</minimax:tool_call>{% endif %}[e~[{% endfor %}]~b]assistant{{ '\n<think>\n' }}"""
HARMONY = """Reasoning: {{ reasoning_effort | default('medium') }}
{%- for tool in tools or [] %}{{ ' // ' + tool.function.description }}{% endfor %}
{%- for m in messages %}
{%- if m.thinking and m.content and m.tool_calls %}{{ raise_exception('Not both.') }}{% endif %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{%- if m.tool_calls %}<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json
{{- '<|message|>' ~ m.tool_calls[0].function.arguments | tojson }}<|call|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}<|start|>assistant"""

TEMPLATES = {
    family_chat.KIMI: KIMI,
    family_chat.GLM_4_5: GLM.replace("</arg_key>~", "</arg_key>\n").replace("~", "{{ '\n' }}"),
    family_chat.GLM_4_7: GLM.replace("~", ""),
    family_chat.MINIMAX: MINIMAX,
    family_chat.DEEPSEEK_V32: default_chat_template("deepseek_v32"),
    family_chat.DEEPSEEK_V4: default_chat_template("deepseek_v4"),
    family_chat.GPT_OSS: HARMONY,
}


class TestShortTemplates(family_chat.Checks):
    @pytest.fixture(params=TEMPLATES, ids=lambda family: family.format)
    def chat(self, request):
        return Chat(request.param, TEMPLATES[request.param])


def with_calls(*names_and_ids, **fields):
    calls = [{"id": call_id, "function": {"name": name, "arguments": {}}} for name, call_id in names_and_ids]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(text, call_id=""):
    return {"role": "tool", "content": text, "tool_call_id": call_id}


def test_kimi_is_shown_its_own_ids_and_others_are_numbered_like_them():
    messages = [QUESTION, with_calls(("a", "functions.a:7")), result("A", "functions.a:7")]
    messages += [with_calls(("b", "call_x"), ("c", "call_y")), result("C", "call_y"), result("B")]
    text = prompt_text(vocabulary_of(family_chat.KIMI, KIMI), messages)
    for call_id, content in (("functions.a:7", "A"), ("functions.b:1", "B"), ("functions.c:2", "C")):
        assert f"<|tool_call_begin|>{call_id}<" in text
        assert f"Return of {call_id} {content}" in text


@pytest.mark.parametrize(
    "family", [family_chat.GLM_4_7, family_chat.MINIMAX, family_chat.DEEPSEEK_V4], ids=lambda family: family.format
)
def test_results_that_are_shown_without_ids_follow_the_order_of_their_calls(family):
    messages = [QUESTION, with_calls(("a", "1"), ("b", "2")), result("#B", "2"), result("#A", "1")]
    messages += [with_calls(("c", "2"), ("d", "1")), result("#D", "1"), result("#C", "2")]
    text = prompt_text(vocabulary_of(family, TEMPLATES[family]), messages)
    assert re.findall("#([A-D])", text) == ["A", "B", "C", "D"]


@pytest.mark.parametrize(
    "family", [family_chat.DEEPSEEK_V32, family_chat.DEEPSEEK_V4], ids=lambda family: family.format
)
def test_without_reasoning_deepseeks_next_prompt_continues_the_last(family):
    vocabulary = vocabulary_of(family, TEMPLATES[family])
    first = prompt_text(vocabulary, [QUESTION])
    assert first.endswith("<｜Assistant｜></think>")
    assert prompt_text(vocabulary, [QUESTION, {"role": "assistant", "content": "Yes."}, QUESTION]).startswith(first)


def test_in_harmony_each_call_is_followed_by_its_own_result():
    both = with_calls(("a", "1"), ("b", "2"), content="Wait.", reasoning_content="Hm.")
    messages = [QUESTION, both, result("B", "2"), result("A", "1")]
    apart = [QUESTION, with_calls(("a", "1"), reasoning_content="Hm.\n\nWait."), result("A")]
    apart += [with_calls(("b", "2")), result("B")]
    vocabulary = vocabulary_of(family_chat.GPT_OSS, HARMONY)
    tools = [{"type": "function", "function": {"name": "a"}}]  # The template needs a description, and this has none.
    assert prompt_text(vocabulary, messages, tools=tools) == prompt_text(vocabulary, apart, tools=tools)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>commentary to=functions.weather",
        " to=functions.weather<|channel|>commentary <|constrain|>json",
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, family_chat.STRICT_TOOLS], ids=["free", "strict"])
def test_in_harmony_a_remark_may_precede_a_call_in_any_of_its_forms(header, tools):
    script = f'<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{header}<|message|>{{"city": "Bern"}}'
    assert Chat(family_chat.GPT_OSS, HARMONY).answer(script, tools=tools) == (
        "",
        "Wait.",
        [("weather", {"city": "Bern"})],
    )


def test_in_harmony_a_spent_budget_ends_the_reasoning():
    chat = Chat(family_chat.GPT_OSS, HARMONY)
    begun = "<|channel|>analysis<|message|>the river"
    budget = len(chat.vocabulary.tokenizer.encode(begun))
    rest = f"{chat.family.to_answer}Yes."
    assert chat.answer(begun + rest, thinking_budget=budget) == ("the river", "Yes.", [])
    assert chat.answer(f"{begun} was{rest}", thinking_budget=budget) is None


def test_in_harmony_a_begun_answer_continues_the_final_message():
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    text = prompt_text(vocabulary_of(family_chat.GPT_OSS, HARMONY), messages, continue_final_message=True)
    assert text.endswith("<|start|>assistant<|channel|>final<|message|>It is")


def test_line_breaks_after_reasoning_that_the_prompt_closed_are_not_part_of_the_answer():
    chat = Chat(family_chat.DEEPSEEK_V4, TEMPLATES[family_chat.DEEPSEEK_V4])
    calls = chat.written().partition("</think>")[2]
    assert calls.startswith("\n\n")
    assert chat.answer(calls, thinking=False, tools=TOOLS, tool_choice="required") == ("", "", chat.calls)
    assert chat.answer("\nYes.", thinking=False) == ("", "Yes.", [])


def test_v4_keeps_earlier_reasoning_only_in_a_conversation_with_tools():
    vocabulary = vocabulary_of(family_chat.DEEPSEEK_V4, TEMPLATES[family_chat.DEEPSEEK_V4])
    answer = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    assert "Hm." not in prompt_text(vocabulary, [QUESTION, answer, QUESTION], thinking=True)
    assert "Hm." in prompt_text(vocabulary, [QUESTION, calling("Ask."), RESULT, answer, QUESTION], thinking=True)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (HARMONY, "low low medium high high high"),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high high high high max max"),
        ("{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}", "low low high high max max"),
        (
            "{% set e = reasoning_effort | default('xhigh') %}"
            "{{ e if e in ('low', 'medium', 'xhigh') else raise_exception('No.') }}",
            "low low medium xhigh xhigh xhigh",
        ),
        (default_chat_template("deepseek_v4"), "None None None None None max"),
        ("{{ 'low' }}", "None None None None None None"),
    ],
    ids=["gpt-oss", "glm-5.2", "glm-5.3", "qwen3.8", "deepseek-v4", "no efforts"],
)
def test_an_effort_becomes_one_that_the_template_knows(source, expected):
    template = ChatTemplate(source, {})
    efforts = ("minimal", "low", "medium", "high", "xhigh", "max")
    assert [str(template_effort(template, effort)) for effort in efforts] == expected.split()


def test_an_effort_reaches_a_template_that_takes_one_and_otherwise_limits_the_reasoning():
    body = {"messages": [QUESTION], "max_tokens": 9, "output_config": {"effort": "low"}}
    for request in (request_of([QUESTION], reasoning_effort="low"), read_messages_request(RequestFields(body)).request):
        vocabulary = vocabulary_of(family_chat.GPT_OSS, HARMONY)
        prompt = prompt_of(vocabulary, request)
        assert vocabulary.tokenizer.decode(prompt.tokens).startswith("Reasoning: low")
        assert prompt.effort_budget is None
        assert prompt_of(vocabulary_of(family_chat.MINIMAX, MINIMAX), request).effort_budget == 1024


def test_the_budget_of_an_effort_ends_the_reasoning_unless_the_request_has_its_own():
    chat = Chat(family_chat.MINIMAX, MINIMAX)
    script = f"{'~' * 300}</think>Yes."
    assert chat.answer(script, reasoning_effort="minimal") is None
    assert chat.answer(script, reasoning_effort="minimal", thinking_budget=400) == ("~" * 300, "Yes.", [])

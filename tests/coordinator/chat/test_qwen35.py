"""Runs the checks of Qwen3.5's chat on a small template. tests/test_llama_cpp.py runs them on the published one."""

import pytest
from transformers import PreTrainedTokenizerFast

from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.tokenizer import Tokenizer

from support import qwen35_chat, tiny

# Like the published template, this one joins parts with nothing, refuses a late system message, opens the reasoning,
# keeps past reasoning only after the last question, and writes calls as tags.
TEMPLATE = r"""
{%- set question = namespace(index=0) -%}
{%- for message in messages -%}
  {%- if message.role == 'user' %}{% set question.index = loop.index %}{% endif -%}
  {%- if message.role == 'system' and not loop.first %}{{ raise_exception('That comes too late.') }}{% endif -%}
{%- endfor -%}
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor -%}
{%- for message in messages -%}
  {%- set text = message.content if message.content is string else message.content | map(attribute='text') | join -%}
  {{- '<|im_start|>' ~ message.role ~ '\n' -}}
  {%- if message.role == 'assistant' and loop.index > question.index -%}
    {{- '<think>\n' ~ message.reasoning_content ~ '\n</think>\n\n' -}}
  {%- endif -%}
  {{- text -}}
  {%- for call in message.tool_calls -%}
    {{- ('\n\n' if text else '') if loop.first else '\n' -}}
    {{- '<tool_call>\n<function=' ~ call.function.name ~ '>\n' -}}
    {%- for name, value in call.function.arguments.items() -%}
      {{- '<parameter=' ~ name ~ '>\n' ~ (value if value is string else value | tojson) ~ '\n</parameter>\n' -}}
    {%- endfor -%}
    {{- '</function>\n</tool_call>' -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\n<think>\n' ~ ('\n</think>\n\n' if enable_thinking is false else '') -}}
{%- endif -%}
"""


@pytest.fixture(scope="module")
def backend():
    backend = tiny.make_tokenizer()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|image_pad|>"])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return backend


@pytest.fixture(scope="module")
def vocabulary(backend):
    config = TokenizerConfig(TEMPLATE, template_tokens={}, stop_tokens=[backend.token_to_id("<|im_end|>")])
    return Vocabulary(Tokenizer(backend.to_str(), config), backend.get_vocab_size())


@pytest.fixture(scope="module")
def reference(backend):
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)


class TestSmallTemplate(qwen35_chat.Checks):
    pass

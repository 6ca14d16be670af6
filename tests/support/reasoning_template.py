"""A chat template that treats reasoning as Qwen3.5's does.

It opens the reasoning at the end of the prompt, and shows it only in the answers since the user's last message.
"""

TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% set last = namespace(query=0) %}
{% for message in messages %}{% if message.role == 'user' %}{% set last.query = loop.index %}{% endif %}{% endfor %}
{% for message in messages %}
<|role|>{{ message.role }}<|text|>
{%- if message.role == 'assistant' and loop.index > last.query %}
<think>{{ '\\n' + message.reasoning_content | default('') + '\\n' }}</think>
{%- endif %}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{% endfor %}
<|role|>assistant<|text|><think>{{ '\\n\\n</think>' if enable_thinking is false else '\\n' }}"""

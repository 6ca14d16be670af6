"""A scripted model for the web page's tests. The last message chooses its answer."""

from support import parrot, tiny

REASONING = "They want a loop."
CODE = 'for n in range(3):\n    print(f"<b>{n}</b> is a number, and this line is too long for a phone")'
MARKDOWN_PIECES = [
    *("## Count", "ing\n\nUse a **for", "** loop with `range`:\n\n``", f"`python\n{CODE}", "\n```\n\n1. It starts "),
    *("at *zero*.\n2. It stops before 3.\n\n| n | word |\n", "|-:|-|\n| 0 | ноль 🦆 |\n"),
]
PLAIN = "Hi there."

_TEMPLATE = """\
{% for message in messages %}<|role|>{{ message.role }}<|text|>{{ message.content }}<|end|>{% endfor %}
<|role|>assistant<|text|>
{%- set last = messages[-1].content %}
{%- if last == 'Code.' %}<think>{% elif last == 'Forever.' %}<|forever|>{% elif last == 'Attack.' %}<|attack|>
{%- else %}<|plain|>{% endif %}"""


def attack(url):
    """Returns markup that would run a script or fetch from `url`, if a page took it for more than text."""
    return (
        f"<script>window.attacked = true; fetch('{url}/script')</script>\n\n"
        f'<img src="{url}/img" onerror="window.attacked = true">\n\n'
        f"![chart]({url}/image.png) ![own](/health) [run](javascript:window.attacked=true) [data](data:text/html,x)\n\n"
        f'[quoted]({url}/"onmouseover="window.attacked=true) <iframe src="{url}/frame"></iframe>\n\n'
        f'<style>body {{ background: url({url}/style) }}</style> <link rel="prefetch" href="{url}/link">\n\n'
        f'<meta http-equiv="refresh" content="0; url={url}/meta"> <svg onload="window.attacked = true"></svg>\n\n'
        f'```"><img src="{url}/fence">\n</code></pre><img src="{url}/code">\n```\n\n'
        f'| <img src="{url}/cell"> |\n|-|\n'
    )


def write_checkpoint(folder, attack_url):
    end = tiny.CONTROLS[0]
    scripts = [
        ["<think>", REASONING, "</think>", *MARKDOWN_PIECES, end],
        ["<|plain|>", "Hi ", "there.", end],
        ["<|forever|>", "On ", "and on.\n\n", "On "],
        ["<|attack|>", attack(attack_url), end],
    ]
    return parrot.write_scripted(folder, _TEMPLATE, scripts, ["<|plain|>", "<|forever|>", "<|attack|>", "</think>"])

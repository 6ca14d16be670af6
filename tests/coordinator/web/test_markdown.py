"""The page's Markdown, against markdown-it."""

import random
import re
from collections import Counter
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

pytestmark = pytest.mark.browser

REFERENCE = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
WORDS = ["expert", "base_bytes", "R", "2 * 3", "a < b", "слово", "层", "(aside)", "end."]
FRAGMENTS = [
    *("*", "**", "***", "_", "__", "~~", "`", "```", "\\", "[", "]", "![", "](", "(", ")", "|", "|-|", "#", "# ", "> "),
    *("- ", "1. ", "---", "===", " ", "    ", "\t", "\n", "\n", "\n\n", "\r\n", "\u2028", "<", ">", '"', "&", "$"),
    *("javascript:", "http://", "http://x.test/", "mailto:", "img src=x onerror=y", "ж", "ю", "я"),
]
TAGS = {
    *("p", "h1", "h2", "h3", "h4", "h5", "h6", "hr", "blockquote", "ul", "ol", "li", "em", "strong", "s", "code", "a"),
    *("figure", "figcaption", "span", "button", "pre", "div", "table", "thead", "tbody", "tr", "th", "td"),
}
ATTRIBUTES = {"class", "tabindex", "type", "start", "value", "href", "title", "target", "rel"}


class Outline(HTMLParser):
    """Lists the structure and the words of some HTML, without what only one of the two renderers adds for layout."""

    def __init__(self, html):
        super().__init__()
        self.items = []
        self.tags = []
        self._open = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if self._matters(tag):
            self.items.append((tag, dict(attrs).get("href")))
        if tag != "hr":
            self._open.append(tag)

    def handle_startendtag(self, tag, attrs):
        self.handle_starttag(tag, attrs)

    def handle_endtag(self, tag):
        self._open.pop()
        if self._matters(tag):
            self.items.append(f"/{tag}")

    def handle_data(self, data):
        if "pre" in self._open:
            self.items.append(data.rstrip("\n"))
        elif "figcaption" not in self._open:
            self.items += data.split()

    def _matters(self, tag):
        is_item_text = tag == "p" and self._open[-1:] == ["li"]
        return not is_item_text and tag not in ("div", "figure", "figcaption", "span", "button")


@pytest.fixture
def render(tab):
    """Returns the HTML of each text. With a `piece` length, a text is shown bit by bit, as if it streamed."""
    script = """async ([texts, piece]) => {
        const { MarkdownView } = await import("./web/markdown.js");
        return texts.map((text) => {
            const view = new MarkdownView();
            for (let end = piece; piece && end < text.length; end += piece) view.show(text.slice(0, end));
            view.show(text);
            return view.element.innerHTML;
        });
    }"""
    return lambda texts, piece=0: tab.page.evaluate(script, [texts, piece])


def inline(rng, styles=("*", "**", "~~", "`", "link")):
    parts = [rng.choice(WORDS[:2])]
    for _ in range(rng.randint(0, 3)):
        style = rng.choice([None, *styles])
        others = [other for other in styles if other != style]
        if style is None:
            parts.append(rng.choice(WORDS))
        elif style == "link":
            parts.append(f"[{inline(rng, others)}](https://x.test/a_(b)?c=d)")
        elif style == "`":
            parts.append(rng.choice(["`*x* <b>`", "`` a`b ``"]))
        else:
            parts.append(f"{style}{inline(rng, others)}{style}")
    return " ".join(parts)


def blocks(rng, depth):
    """Returns the lines of some blocks. Text stands between any two, so that they cannot merge."""
    lines = [inline(rng)]
    for _ in range(rng.randint(0, 2)):
        lines += ["", *block(rng, depth), "", inline(rng)]
    return lines


def block(rng, depth):
    match rng.choice(["heading", "rule", "fence", "table", "lines", *["quote", "bullets", "numbers"] * (depth < 2)]):
        case "heading":
            return rng.choice([["#" * rng.randint(1, 6) + " " + inline(rng)], [inline(rng), "==="]])
        case "rule":
            return [rng.choice(["---", "* * *", "___"])]
        case "fence":
            fence = rng.choice(["````", "~~~"])
            return [fence + "md", "# not a heading", "```", "", "  - **x** | y", fence]
        case "table":
            return [f"| {inline(rng)} | b |", "|:-|--:|", f"| {inline(rng)} | a \\| b |", f"c | {inline(rng)}"]
        case "lines":
            return [inline(rng), inline(rng)]
        case "quote":
            return [f"> {line}" for line in blocks(rng, depth + 1)]
        case kind:
            lines = []
            for number in range(9, 9 + rng.randint(1, 3)):
                marker = "- " if kind == "bullets" else f"{number}. "
                first, *rest = blocks(rng, depth + 1)
                lines += [marker + first, *(" " * len(marker) + line for line in rest)]
            return lines


def jumbles(count):
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 40))) for _ in range(count)]


def test_well_formed_markdown_has_the_structure_that_markdown_it_gives_it(render):
    texts = ["\n".join(blocks(random.Random(seed), depth=0)) for seed in range(400)]
    texts += ["Steps:\n- one\n  - two\n- three\nlazy", "Code:\n\n    x = 1\n\n    y\n\nDone", "***a*** _b_"]
    texts += ["- a\n\t- b", "1. Run:\n\t```\n\tmake\n\t```", "**yes**/**no** for **$5** or **$10**"]
    for text, html in zip(texts, render(texts), strict=True):
        assert Outline(html).items == Outline(REFERENCE.render(text)).items, text


@pytest.mark.parametrize(
    "text",
    [
        "x**2 + y**2 and src/*/tests/*",
        "Define __init__ and my_long_name_",
        r"\(\mathbf{x}_i + \mathbf{y}_{j}\) and C:\Users\me",
        "$$\nf(x) = a\n- b\n+ c\n> 0\n$$",
        "\\[\n- b *c*\n\\]",
        r"$\|x\|_2$ and $f\big|_{x=0} + |_y_$",
        r"C:\Users\_me\*.txt",
        "items[0](x) and [a]: b &amp; <T>",
    ],
)
def test_code_and_tex_outside_backticks_stay_as_they_were_written(render, text):
    (html,) = render([text])
    assert Outline(html).items == [("p", None), *text.split(), "/p"]


def test_items_keep_their_numbers_and_addresses_their_letters(render):
    restarted, repeated, address = render(["1. a\n2. b\n\n1. c", "1. a\n1. b", "See (https://x.test/Москва)."])
    assert re.findall(r'value="(\d)"', restarted) == ["1", "2", "1"]
    assert "value=" not in repeated
    assert ("a", "https://x.test/Москва") in Outline(address).items


def test_any_text_keeps_its_letters_and_gives_only_harmless_elements(render):
    texts = jumbles(3000)
    for text, html in zip(texts, render(texts), strict=True):
        for tag, attributes in Outline(html).tags:
            assert tag in TAGS
            assert attributes.keys() <= ATTRIBUTES
            assert re.match("http|mailto:", attributes.get("href", "http")), text
        assert not Counter(re.findall(r"[жюя\\$]", text.replace("\\|", ""))) - Counter(html), text


def test_streaming_ends_in_what_the_whole_text_gives(render):
    texts = jumbles(300) + ["\n".join(blocks(random.Random(seed), depth=1)) for seed in range(30)]
    assert render(texts, piece=3) == render(texts)


def test_a_model_that_repeats_one_symbol_cannot_crash_the_page(render):
    units = [
        "> ",
        "- ",
        "*a ",
        "*a* ",
        "[",
        "[a](http://(",
        "` ``",
        "|",
        " ",
        "1. a\n",
        "a|b\n",
        "http://",
        "~",
        "\\(",
        "$",
        "\n",
    ]
    texts = [unit * 30_000 + "end" for unit in units]
    assert all("end" in html for html in render(texts))

"""Checks of the newer families' chats, which run on their published templates and on short ones that behave alike."""

from functools import cache
from typing import NamedTuple

import pytest

from rapidmoe.coordinator.chat.channels import ChannelParser
from rapidmoe.coordinator.chat.parser import Ending, Parser
from rapidmoe.coordinator.chat.tools import FORMATS
from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.tokenizer import Tokenizer

from support import tiny
from support.qwen35_chat import ARGUMENTS, QUESTION, RESULT, TOOLS, calling, parsed, prompt_of, request_of, stream

BOS = "<｜begin▁of▁sentence｜>"
STRICT_TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]


class Family(NamedTuple):
    """Holds a family's added tokens. The first of its `ends` follows a call."""

    format: str
    ends: str
    others: str
    to_answer: str = "</think>"  # This leads from the reasoning to the answer.


_GLM_TOKENS = (
    "[gMASK] <sop> <|system|> <|assistant|> <think> </think> <tool_call> </tool_call> <tool_response> </tool_response> "
    "<arg_key> </arg_key> <arg_value> </arg_value>"
)
_DEEPSEEK_TOKENS = f"{BOS} <｜User｜> <｜Assistant｜> <think> </think> ｜DSML｜"
GLM_4_5 = Family("glm-4.5", "<|observation|> <|user|>", _GLM_TOKENS, to_answer="</think>\n")
GLM_4_7 = Family("glm-4.7", "<|observation|> <|user|>", _GLM_TOKENS)
KIMI = Family(
    "kimi-k2",
    "<|im_end|>",
    "<|im_user|> <|im_assistant|> <|im_system|> <|im_middle|> <think> </think> <|tool_calls_section_begin|> "
    "<|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
)
MINIMAX = Family(
    "minimax-m2", "[e~[", "]~!b[ ]~b] <think> </think> <minimax:tool_call> </minimax:tool_call>", "\n</think>\n\n"
)
DEEPSEEK_V32 = Family("deepseek-v3.2", "<｜end▁of▁sentence｜>", _DEEPSEEK_TOKENS)
DEEPSEEK_V4 = Family("deepseek-v4", "<｜end▁of▁sentence｜>", _DEEPSEEK_TOKENS)
GPT_OSS = Family(
    "harmony",
    "<|call|> <|return|>",
    "<|start|> <|end|> <|channel|> <|message|> <|constrain|>",
    to_answer="<|end|><|start|>assistant<|channel|>final<|message|>",
)


@cache
def vocabulary_of(family, template, special=True):
    """Returns a small vocabulary with a family's tokens. Publishers differ in which of those they flag as special."""
    native = tiny.make_tokenizer()
    native.add_special_tokens(family.ends.split())
    for token in family.others.split():
        is_special = special or token.startswith("]~")
        (native.add_special_tokens if is_special else native.add_tokens)([token])
    stop_tokens = [native.token_to_id(token) for token in family.ends.split()]
    config = TokenizerConfig(template, {"bos_token": BOS}, stop_tokens)
    return Vocabulary(Tokenizer(native.to_str(), config), native.get_vocab_size())


def prompt_text(vocabulary, messages, **fields):
    tokens = prompt_of(vocabulary, request_of(messages, **fields)).tokens
    return vocabulary.tokenizer.backend.decode(tokens, skip_special_tokens=False)


class Chat:
    """Plays a model that writes what its template would, in answer to one question."""

    def __init__(self, family, template, special=True):
        self.family = family
        self.vocabulary = vocabulary_of(family, template, special)
        self.reasons = self.vocabulary.tokenizer.chat_template.supports_reasoning
        self.reasoning = "Ask." if self.reasons else ""
        self.call_count = 1 if family is GPT_OSS else 2
        self.calls = [("weather", ARGUMENTS)] * self.call_count

    def request(self, **fields):
        return request_of([QUESTION], **{"thinking": self.reasons or None} | fields)

    def written(self, text=""):
        """Returns what the template adds to the prompt for an answer with reasoning and calls, up to its end token."""
        fields = {"tools": TOOLS, "thinking": self.reasons or None}
        first = prompt_text(self.vocabulary, [QUESTION], **fields)
        answered = [QUESTION, calling(self.reasoning, text, self.call_count), *[RESULT] * self.call_count]
        second = prompt_text(self.vocabulary, answered, **fields)
        assert second.startswith(first)
        return second.removeprefix(first).partition(self.family.ends.split()[0])[0]

    def written_before_answer(self):
        """Returns the reasoning, with all that stands between it and an answer's text."""
        return self.written().partition("Ask.")[0] + "Ask." + self.family.to_answer if self.reasons else ""

    def answer(self, script, **fields):
        """Returns the reasoning, the text and the calls, or None if the script breaks a constraint."""
        deltas = stream(self.vocabulary, self.request(**fields), script, end=self.family.ends.split()[0])
        return deltas and parsed(deltas)


class Checks:
    """A subclass provides the fixture `chat`."""

    def test_what_the_template_writes_is_read_back_wherever_the_stream_is_cut(self, chat):
        text = "" if chat.family is GPT_OSS else "Let me look."
        written = chat.written(text)
        expected = (chat.reasoning, text, chat.calls)
        assert chat.answer(written, tools=TOOLS) == expected

        request = chat.request(tools=TOOLS)
        prompt = prompt_of(chat.vocabulary, request)
        assert prompt.tool_format is FORMATS[chat.family.format]
        parser_class = ChannelParser if chat.family is GPT_OSS else Parser
        for cut in range(len(written)):
            parser = parser_class(prompt.reasoning, [], prompt.tool_format, request.tools)
            assert parsed([parser.push(written[:cut]), parser.push(written[cut:], Ending.FINISHED)]) == expected

    @pytest.mark.parametrize(
        "fields", [{"tools": TOOLS, "tool_choice": "required"}, {"tools": STRICT_TOOLS}], ids=["required", "strict"]
    )
    def test_the_grammar_accepts_what_the_template_writes_and_refuses_a_wrong_call(self, chat, fields):
        written = chat.written()
        assert chat.answer(written, **fields) == (chat.reasoning, "", chat.calls)
        for right, wrong in (("weather", "time"), ("[1, 2]", '["a"]'), ("city", "town")):
            assert chat.answer(written.replace(right, wrong), **fields) is None
        plain = chat.answer(chat.written_before_answer() + "No <call>.", **fields)
        assert plain == (None if "tool_choice" in fields else (chat.reasoning, "No <call>.", []))

    def test_a_schema_applies_after_the_reasoning(self, chat):
        fields = {"response_format": {"type": "json_object"}}
        reasoning = chat.written_before_answer()
        assert chat.answer(reasoning + '{"a": 1}', **fields) == (chat.reasoning, '{"a": 1}', [])
        assert chat.answer(reasoning + "No.", **fields) is None

    def test_with_thinking_off_the_model_cannot_reason(self, chat):
        if chat.family is GPT_OSS:
            assert chat.answer("<|channel|>final<|message|>Yes.", thinking=False) == ("", "Yes.", [])
            assert chat.answer("<|channel|>analysis<|message|>Hm.", thinking=False) is None
            return
        assert chat.answer("Yes.", thinking=False) == ("", "Yes.", [])
        answer = chat.answer("<think>Hm.</think>Yes.", thinking=False)
        assert answer is None or answer[0] == ""

    def test_a_familys_tokens_stay_text_in_whatever_the_client_sends(self, chat):
        added_ids = chat.vocabulary.tokenizer.backend.get_added_tokens_decoder()
        template = chat.vocabulary.tokenizer.chat_template.source
        used = [token for token in f"{chat.family.ends} {chat.family.others}".split() if token in template]

        def controls(text):
            message = calling(text, text)
            message["tool_calls"] = [{"function": {"name": "weather", "arguments": {text: text}}}]
            tools = [{"type": "function", "function": {"name": "weather", "description": text}}]
            messages = [QUESTION | {"content": text}, message, RESULT | {"content": text}]
            prompt = prompt_of(chat.vocabulary, request_of(messages, tools=tools, thinking=chat.reasons or None))
            shown = chat.vocabulary.tokenizer.backend.decode(prompt.tokens, skip_special_tokens=False)
            return [token for token in prompt.tokens if token in added_ids], shown.count(text)

        assert controls(f"({' '.join(used)})") == controls("(harmless)")

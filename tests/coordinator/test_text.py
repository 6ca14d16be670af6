import pytest

from rapidmoe.coordinator.text import Detokenizer
from rapidmoe.weights.checkpoint import Checkpoint

from support import tiny


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return Checkpoint(checkpoint).tokenizer()


def deltas(tokenizer, tokens, keep=()):
    stream = Detokenizer(tokenizer, tokenizer.encode("the"), keep)
    return [*map(stream.push, tokens), stream.pending_text()]


def test_a_character_split_across_tokens_arrives_whole(tokenizer):
    text = "Жёлтый 猫が好き 🦆🎉 ok"
    pieces = deltas(tokenizer, tokenizer.encode(text))
    assert "".join(pieces) == text
    assert "" in pieces[:-1]


@pytest.mark.parametrize("seed", range(20))
def test_any_tokens_stream_to_what_they_decode_to(tokenizer, seed):
    tokens = tiny.random_tokens(200, seed)
    assert "".join(deltas(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_only_the_special_tokens_that_are_asked_for_are_spelled(tokenizer):
    assert "".join(deltas(tokenizer, tokenizer.encode("a<|role|>b<|text|>c"), keep={"<|text|>"})) == "ab<|text|>c"

import pytest

from rapidmoe.coordinator.text import TextStream
from rapidmoe.weights.checkpoint import Checkpoint

from support import tiny


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return Checkpoint(checkpoint).tokenizer()


def deltas(tokenizer, tokens, stops=()):
    stream, pieces = TextStream(tokenizer, list(stops), tokenizer.encode("the")), []
    for token in tokens:
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    pieces.append(stream.flush())
    assert "".join(pieces) == stream.text
    return pieces


def test_a_character_split_across_tokens_arrives_whole(tokenizer):
    text = "Жёлтый 猫が好き 🦆🎉 ok"
    pieces = deltas(tokenizer, tokenizer.encode(text))
    assert "".join(pieces) == text
    assert "" in pieces[:-1]


@pytest.mark.parametrize("seed", range(20))
def test_any_tokens_stream_to_what_they_decode_to(tokenizer, seed):
    tokens = tiny.random_tokens(200, seed)
    assert "".join(deltas(tokenizer, tokens)) == tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("stops", "expected"),
    [(["END"], "one EN two "), (["ND t", "zzz"], "one EN two E"), (["🦆!"], "one EN two END three "), (["!?"], None)],
)
def test_no_part_of_a_stop_string_is_ever_sent(tokenizer, stops, expected):
    text = "one EN two END three 🦆!"
    assert "".join(deltas(tokenizer, tokenizer.encode(text), stops)) == (expected or text)

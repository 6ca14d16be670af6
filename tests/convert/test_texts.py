import pytest
from tokenizers.processors import TemplateProcessing

from rapidmoe.convert.texts import MAX_TOKENS, calibration_sequences, evaluation_windows
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.checkpoint import Checkpoint

from support import tiny


@pytest.fixture
def sequences_of(checkpoint, tmp_path):
    def read(data):
        (path := tmp_path / "mon été.txt").write_bytes(data)
        return calibration_sequences(Checkpoint(checkpoint).tokenizer(), path, 4096)

    return read


def test_the_shipped_text_has_many_openings_and_chats_in_the_models_template(checkpoint):
    sequences = calibration_sequences(Checkpoint(checkpoint).tokenizer(), None, 4096)
    assert len({sequence[0] for sequence in sequences}) > 30
    assert sum(sequence[0] == tiny.CONTROLS.index("<|role|>") for sequence in sequences) >= 5


def test_a_template_that_takes_no_system_message_still_gets_every_document():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('roles must alternate') }}{% endif %}"
    tokenizer = Tokenizer(tiny.make_tokenizer().to_str(), TokenizerConfig(strict + tiny.TEMPLATE, {}, [0]))
    lenient = Tokenizer(tokenizer.definition, TokenizerConfig(tiny.TEMPLATE, {}, [0]))
    found, whole = (sum(map(len, calibration_sequences(each, None, 4096))) for each in (tokenizer, lenient))
    assert 0.99 * whole < found < whole


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_marks_and_line_endings_change_nothing(sequences_of, encoding, newline):
    text = tiny.words(900)
    assert sequences_of(text.replace("\n", newline).encode(encoding)) == sequences_of(text.encode())


def test_a_long_text_is_sampled_from_end_to_end(sequences_of):
    sequences = sequences_of(b"a " * 600_000 + b"7 " * 600_000)
    assert MAX_TOKENS - 1024 < sum(map(len, sequences)) <= MAX_TOKENS
    assert set(sequences[1]) != set(sequences[-2])


@pytest.mark.parametrize(
    ("data", "complaint"), [(b"", "has 0 tokens"), (b"caf\xe9 " * 500, "not UTF-8"), (b"a\0" * 500, "not plain text")]
)
def test_an_unusable_text_is_refused(sequences_of, data, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        sequences_of(data)


def test_windows_span_the_text_without_overlap_and_open_with_bos(tmp_path):
    native, path = tiny.make_tokenizer(), tmp_path / "text.txt"
    path.write_text(tiny.noise(1000))
    tokens = native.encode(path.read_text()).ids
    native.post_processor = TemplateProcessing(single="<|role|> $A", special_tokens=[("<|role|>", 1)])
    tokenizer = Tokenizer(native.to_str(), TokenizerConfig(None, {}, [0]))
    assert calibration_sequences(tokenizer, path, 401) == [
        [1, *tokens[n : n + 400]] for n in range(0, len(tokens), 400)
    ]
    assert evaluation_windows(tokenizer, path, 2, 101) == [[1, *tokens[:100]], [1, *tokens[-100:]]]
    assert len(evaluation_windows(tokenizer, path, 50, 101)) == len(tokens) // 100
    assert evaluation_windows(tokenizer, path, 50, 5000) == [[1, *tokens]]

import io
import os

import pytest

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.text import decode_text, read_lines

pytestmark = pytest.mark.floors

MARKED = ["utf-8", "utf-16-le", "utf-16-be"]
TEXT = "y\r\nTrès 上 \u0d0a 🦆\rthird\n\nlast"  # in UTF-16, two of these characters hold the byte of a line feed


@pytest.mark.parametrize("encoding", MARKED)
@pytest.mark.parametrize("read_bytes", [1, 3, 1000])
def test_a_stream_gives_the_same_lines_however_its_bytes_arrive(encoding, read_bytes):
    data = f"\ufeff{TEXT}".encode(encoding)

    class Trickle(io.BytesIO):
        def read1(self):
            return self.read(read_bytes)

    assert decode_text(data) == TEXT
    assert list(read_lines(Trickle(data), "it")) == TEXT.splitlines()


@pytest.mark.parametrize(("mark", "encoding"), [("", "utf-8"), *(("\ufeff", encoding) for encoding in MARKED)])
def test_a_line_is_delivered_before_the_next_is_written(mark, encoding):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)  # so that a read too many looks like the end, and does not hang
    with os.fdopen(reader, "rb") as stream, os.fdopen(writer, "wb", buffering=0) as pipe:
        lines = read_lines(stream, "it")
        for text, expected in ((f"{mark}y\n", "y"), ("é\r\n", "é")):
            pipe.write(text.encode(encoding))
            assert next(lines) == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"])
def test_other_encodings_are_refused(encoding):
    data = ("déjà\n" if encoding == "cp1252" else "plain\n").encode(encoding)
    with pytest.raises(UnicodeError):
        decode_text(data)
    with pytest.raises(RapidMoEError, match=r"Line 1 of it is not .* Save it as UTF-8"):
        next(read_lines(io.BytesIO(data), "it"))


def test_a_stream_that_ends_inside_a_character_is_refused():
    with pytest.raises(RapidMoEError, match="Line 2 of it is not UTF-8"):
        list(read_lines(io.BytesIO("a\né".encode()[:-1]), "it"))

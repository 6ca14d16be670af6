import pytest

from rapidmoe.protocols.endpoint import clean_api_key, default_endpoint
from rapidmoe.protocols.errors import RapidMoEError


def test_a_carriage_return_is_no_part_of_the_endpoint(monkeypatch):
    monkeypatch.setenv("RAPIDMOE_ENDPOINT", "ipc:///tmp/s\r")
    assert default_endpoint() == "ipc:///tmp/s"


@pytest.mark.parametrize(("key", "cause"), [(" \t", "is blank"), ("a\r\nb", r"'\\r'"), ("\ufeffa", r"'\\ufeff'")])
def test_a_key_that_no_client_could_send_is_refused_with_the_cause(key, cause):
    with pytest.raises(RapidMoEError, match=f"RAPIDMOE_API_KEY.*{cause}"):
        clean_api_key(key)

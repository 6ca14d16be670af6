import pytest

from rapidmoe.coordinator.http.fields import RequestFields
from rapidmoe.launch.cluster.affinity import MAX_REMEMBERED_PROMPTS, AffinityTable, prompt_text
from rapidmoe.launch.cluster.messages import Affinity

SYSTEM = {"role": "system", "content": "Be kind."}
HELLO = {"role": "user", "content": "Hello"}
MARKED_HELLO = {"role": "user", "content": [{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}]}
REST = [{"role": "assistant", "content": "Hi."}, {"role": "user", "content": "Why?"}]


def find(table, path, body, prompt):
    return table.find(path, RequestFields(body), prompt)


def found(earlier, later, owner="me"):
    table = AffinityTable()
    table.remember(prompt_text(RequestFields(earlier), "me"), "a")
    return find(table, "/", later, prompt_text(RequestFields(later), owner)).replica


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ({"messages": [SYSTEM, HELLO]}, {"messages": [SYSTEM, HELLO, *REST]}),
        ({"messages": [MARKED_HELLO], "system": "1"}, {"messages": [HELLO, *REST], "system": "2"}),
        ({"input": "Hello"}, {"input": [HELLO, *REST]}),
        ({"prompt": "Once up"}, {"prompt": "Once upon a time"}),
        ({"prompt": [1, 2]}, {"prompt": [1, 2, 3]}),
    ],
)
def test_a_follow_up_finds_its_earlier_turn_but_only_for_the_same_owner(earlier, later):
    assert found(earlier, later) == "a"
    assert found(earlier, later, owner="you") is None


def test_a_shared_beginning_is_not_a_follow_up():
    assert found({"messages": [SYSTEM, HELLO]}, {"messages": [SYSTEM, REST[1]]}) is None
    assert found({"prompt": [1, 2]}, {"prompt": [1, 23]}) is None
    assert found({}, {"prompt": "Once"}) is None


def test_the_longest_earlier_turn_wins_until_it_is_forgotten():
    table = AffinityTable()
    table.remember(b"one two", "b")
    table.remember(b"one", "a")
    assert find(table, "/", {}, b"one two three").replica == "b"
    for number in range(MAX_REMEMBERED_PROMPTS - 1):
        table.remember(b"%d" % number, "c")
    assert find(table, "/", {}, b"one two three").replica == "a"


def test_a_stored_id_requires_its_holder_and_an_item_that_is_sent_whole_does_not():
    stored_id = "msg_k3x9aa01" + "0" * 32
    required = Affinity(replica="k3x9aa01", is_required=True)
    table = AffinityTable()
    assert find(table, f"/v1/responses/{stored_id}/input_items", {}, b"") == required
    assert find(table, "/v1/responses", {"previous_response_id": stored_id}, b"") == required
    assert find(table, "/v1/responses", {"extra_body": {"previousResponseId": stored_id}}, b"") == required
    assert find(table, "/v1/responses", {"input": [{"id": stored_id}]}, b"") == required
    assert find(table, "/v1/responses", {"input": [{"id": stored_id, **REST[0]}]}, b"") == Affinity()

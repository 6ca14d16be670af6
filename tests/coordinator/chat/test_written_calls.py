from rapidmoe.coordinator.chat.written_calls import WrittenCalls
from rapidmoe.protocols.api import ToolCall

ARGUMENTS = {"city": "Zürich", "days": 2}


def test_a_spelling_is_recalled_only_for_the_same_calls_in_the_same_scope():
    written = WrittenCalls()
    written.remember("ann", [ToolCall("weather", ARGUMENTS, "first")], "one way")
    written.remember("ann", [ToolCall("weather", ARGUMENTS, "second")], "another way")
    reordered = dict(reversed(ARGUMENTS.items()))
    recalled = [written.recall("ann", [ToolCall("weather", reordered, id)]) for id in ("first", "second", "", "other")]
    assert recalled == ["one way", "another way", "one way", ""]
    assert written.recall("bob", [ToolCall("weather", ARGUMENTS, "first")]) == ""
    assert written.recall("ann", [ToolCall("weather", ARGUMENTS | {"days": 3}, "first")]) == ""


def test_the_spellings_that_have_lain_longest_are_forgotten_first():
    written = WrittenCalls()
    calls = [[ToolCall("save", {"n": number}, "id")] for number in range(20)]
    for each in calls:
        written.remember(None, each, "x" * (1 << 20))
        written.recall(None, calls[0])
    assert [bool(written.recall(None, calls[number])) for number in (0, 1, 19)] == [True, False, True]

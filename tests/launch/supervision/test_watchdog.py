from rapidmoe.launch.supervision.watchdog import ChildHealth, diagnose
from rapidmoe.protocols.control import Heartbeat


def watched(seconds, *children):
    """A child is a name and a function of time: its heartbeat or None, whether it is stopped, and its page faults.

    Returns when the first was suspected and when it was given up, and why.
    """
    healths, suspected = [ChildHealth(name) for name, _ in children], None
    for now in range(1, seconds + 1):
        for each, (_, state) in zip(healths, children, strict=True):
            heartbeat, stopped, faults = state(now)
            if heartbeat:
                each.record_heartbeat(heartbeat)
            each.tick(1, stopped, faults)
        if trouble := diagnose(healths, hang_timeout_s=60):
            suspected = suspected or now
            if trouble.fatal:
                return suspected, now, trouble.cause
    return suspected, None, None


def test_loading_for_hours_from_a_slow_disk_is_no_trouble():
    assert watched(7200, ("a", lambda now: (None, False, now // 50))) == (None, None, None)


def test_a_load_that_stalls_is_given_up():
    suspected, given_up, cause = watched(999, ("a", lambda now: (None, False, min(now, 100))))
    assert (suspected, given_up) == (175, 400)
    assert cause.startswith("a has made no progress for 300 s while loading")


def test_neither_idleness_nor_a_step_of_an_hour_is_a_hang():
    idle, slow = (lambda now: (Heartbeat(), False, 0)), (lambda now: (Heartbeat(True, now // 10), False, 0))
    assert watched(3600, ("idle", idle), ("slow", slow)) == (None, None, None)


def test_a_worker_that_spins_or_falls_silent_is_given_up():
    for state in (
        lambda now: (Heartbeat(True, 7), False, now),
        lambda now: (Heartbeat() if now == 1 else None, False, now),
    ):
        assert watched(99, ("a", state))[:2] == (15, 60)


def test_the_one_that_is_waited_for_is_blamed_even_if_the_other_stalled_first():
    children = (
        ("cpu", lambda now: (Heartbeat(True, min(now, 3)), False, 0)),
        ("gpu", lambda now: (Heartbeat(True), False, 0)),
    )
    assert watched(99, *children)[2].startswith("cpu has")


def test_a_short_stop_is_forgiven_and_a_long_one_is_not():
    assert watched(99, ("a", lambda now: (Heartbeat(), now % 5 != 0, 0)))[:2] == (1, None)
    assert watched(99, ("a", lambda now: (Heartbeat(), now > 10, 0)))[:2] == (11, 15)

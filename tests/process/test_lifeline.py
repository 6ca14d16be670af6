import socket

from rapidmoe.process.lifeline import Lifeline
from rapidmoe.protocols.control import Heartbeat, Stop


def ends():
    return map(Lifeline, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))


def test_last_words_arrive_from_a_peer_that_died_with_a_heartbeat_unread():
    launcher, child = ends()
    launcher.send(Heartbeat())
    child.send(Stop("why"))
    child.socket.close()
    assert [launcher.receive(), launcher.receive()] == [Stop("why"), None]


def test_heartbeats_that_nobody_reads_neither_block_nor_crowd_out_a_message():
    launcher, child = ends()
    for _ in range(5000):
        child.send(Heartbeat())
    child.send(Stop("why"))
    child.socket.close()
    assert list(iter(launcher.receive, None))[-2:] == [Heartbeat(), Stop("why")]

import subprocess
import sys

import numpy as np
import pytest

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.steps import COUNTS
from rapidmoe.shm.link import Link, LinkShape, create_link

SHAPE = LinkShape(slots=3, rows=5, widths=Intermediates(hidden=7))
RELAY = """
import sys
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.shm.link import Link, LinkShape
inbound, outbound = (Link(LinkShape(3, 5, Intermediates(7)), int(fd)) for fd in sys.argv[1:])
for step in range(3000):
    (hidden,), refined = inbound.receive(step, 1 + step % 5, own_core=False, timeout_s=60)
    outbound.send(step, Intermediates(hidden * 2), refined + 1)
"""


def test_steps_cross_processes_in_order_with_every_slot_in_flight():
    fds = [create_link(SHAPE) for _ in range(2)]
    there, back = (Link(SHAPE, fd) for fd in fds)
    with subprocess.Popen([sys.executable, "-P", "-c", RELAY, *map(str, fds)], pass_fds=fds):
        for first in range(0, 3000, 3):
            for step in range(first, first + 3):
                there.send(
                    step,
                    Intermediates(np.full((1 + step % 5, 7), step, np.float32)),
                    np.full((1 + step % 5, COUNTS), step, np.int32),
                )
            for step in range(first, first + 3):
                (hidden,), refined = back.receive(step, 1 + step % 5, own_core=first % 2 == 0, timeout_s=60)
                assert (hidden == 2 * step).all()
                assert (refined == step + 1).all()


def test_a_wait_ends_at_its_deadline():
    with pytest.raises(RapidMoEError, match="did not finish step 0"):
        Link(SHAPE, create_link(SHAPE)).receive(0, 1, own_core=True, timeout_s=0.05)

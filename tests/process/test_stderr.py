import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

WRITER = """
import os, sys
from rapidmoe.launch.commands.startup import open_closed_streams
from rapidmoe.process.stderr import guard_stderr
open_closed_streams()
guard_stderr()
for _ in range(1000):
    print("x" * 1000, file=sys.stderr)
print("with no line ending", end="", file=sys.stderr)
assert os.get_inheritable(2)
"""


@pytest.mark.parametrize("fault", ["closed pipe", "unread pipe", "full disk"])
def test_a_log_that_takes_nothing_neither_stops_a_process_nor_changes_its_status(fault):
    with ExitStack() as stack:
        reader, writer = os.pipe()
        reading = stack.enter_context(os.fdopen(reader, "rb"))
        log = stack.enter_context(os.fdopen(writer, "wb"))
        if fault == "closed pipe":
            reading.close()
        elif fault == "full disk":
            log = stack.enter_context(os.fdopen(os.open("/dev/full", os.O_WRONLY), "wb"))
        assert subprocess.run([sys.executable, "-c", WRITER], stderr=log, timeout=60, check=False).returncode == 0


def test_a_closed_standard_error_is_replaced_for_a_process_and_its_children():
    assert subprocess.run([sys.executable, "-c", WRITER], preexec_fn=lambda: os.close(2), check=False).returncode == 0


def test_a_log_that_is_read_loses_nothing():
    written = subprocess.run([sys.executable, "-c", WRITER], capture_output=True, text=True, check=True).stderr
    assert written == ("x" * 1000 + "\n") * 1000 + "with no line ending"

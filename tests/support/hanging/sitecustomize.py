"""On PYTHONPATH, this lets a test hang a child while its other threads live on, as in a deadlock."""

import ctypes
import os
import signal
import sys
import time

_libc = ctypes.CDLL(None)
_libc.signal(int(signal.SIGUSR2), _libc.pause)  # the main thread takes it, wherever it is, and never returns

if os.environ.get("NEVER_LOADS") in sys.orig_argv:
    sys.addaudithook(lambda event, details: event == "import" and details[0] == "torch" and time.sleep(1e6))

import os
import subprocess
import sys

from rapidmoe.launch.supervision.children import CHILD_ENVIRONMENT

MIB = 1 << 20
LOADING = """
import threading, psutil
from concurrent.futures import ThreadPoolExecutor
from rapidmoe.process.heap import trim_heap

def load(_):
    temporary = b"x" * (8 << 20)
    barrier.wait()

barrier = threading.Barrier(8)
before = psutil.Process().memory_info().rss
with ThreadPoolExecutor(8) as pool:
    list(pool.map(load, range(8)))
trim_heap()
print(psutil.Process().memory_info().rss - before)
"""


def test_a_worker_can_return_what_its_loading_threads_have_freed():
    kept_bytes = int(subprocess.check_output([sys.executable, "-P", "-c", LOADING], env=os.environ | CHILD_ENVIRONMENT))
    assert kept_bytes < 4 * MIB

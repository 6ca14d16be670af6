"""Triton's own launcher, specializing and compiling for a GPU that is not there."""

import contextlib
import io
import re
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

_run = JITFunction.run
_DOT = r"tt\.dot .*: tensor<(\d+)x(\d+)x\w+> \* tensor<\d+x(\d+)x"  # It finds the sizes M, K and N of a product.


class Compiler:
    def __init__(self, capability):
        target, self._usage = GPUTarget("cuda", capability, 32), {}
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
            )
        )
        triton.knobs.nvidia.dump_ptxas_log = True

    def compile(self, kernel, args, options):
        with contextlib.redirect_stdout(io.StringIO()) as log:
            return _run(kernel, *args, **options | {"warmup": True}), log.getvalue()

    def describe(self, kernel, args, options):
        compiled, log = self.compile(kernel, args, options)
        if compiled.hash not in self._usage:
            self._usage[compiled.hash] = {
                "kernel": kernel.__name__,
                "binary": compiled.hash,
                "products": [list(map(int, sizes)) for sizes in re.findall(_DOT, compiled.asm["ttir"])],
                "shared_bytes": compiled.metadata.shared,
                "registers": int(re.search(r"Used (\d+) registers", log)[1]),
                "spilled_bytes": max(map(int, re.findall(r"(\d+) bytes spill", log))),
            }
        return self._usage[compiled.hash] | {"grid": options["grid"]}

"""Writes the report, which is one Markdown file that can be attached to a bug."""

import re
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from steps import Result, Verdict

_MAX_OUTPUT_CHARACTERS = 100_000


class Report:
    """Collects the results. It rewrites its file after every step, so a killed run leaves all that it had found."""

    def __init__(self, path: Path, arguments: Sequence[str], simulated: bool) -> None:
        self.path = path
        self._results: list[Result] = []
        command = shlex.join(["gpu_check", *arguments])
        self._introduction = f"# RapidMoE GPU check\n\n`{command}` began at {datetime.now(UTC):%Y-%m-%d %H:%M} UTC."
        if simulated:
            self._introduction += " **The GPU was simulated, so no time or rate below says anything about a real one.**"
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    @property
    def passed(self) -> bool:
        return all(result.verdict is Verdict.PASSED for result in self._results)

    def add(self, result: Result) -> None:
        self._results.append(result)
        self._write()

    def summary(self) -> str:
        rows = [
            f"| {result.part} | {result.title} | {result.verdict} | {result.elapsed_s:.0f} |"
            for result in self._results
        ]
        return "\n".join(["| Part | Step | Result | Seconds |", "|-|-|-|-|", *rows])

    def _write(self) -> None:
        text = "\n\n".join([self._introduction, self.summary(), *map(_section, self._results)])
        # The home folder's path holds the user's name.
        text = re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}(?=/)", "~", text)
        self.path.write_text(f"{text}\n", encoding="utf-8", errors="replace")


def _section(result: Result) -> str:
    output = result.output
    if len(output) > _MAX_OUTPUT_CHARACTERS:
        half = _MAX_OUTPUT_CHARACTERS // 2
        output = f"{output[:half]}\n[{len(output) - 2 * half:,} characters are left out.]\n{output[-half:]}"
    # The fence must be longer than any run of backticks in the output.
    fence = "```" + max(re.findall("`+", output), key=len, default="")
    return f"## {result.part}: {result.title}\n\n{fence}\n{output}\n{fence}"

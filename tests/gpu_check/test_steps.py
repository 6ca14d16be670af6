"""The GPU check's runner and report, on real processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from refiner_timings import core_counts
from report import Report
from steps import Step, Verdict, run_part

from support.launch import alive, wait_until

GPU_CHECK = Path(__file__).parents[2] / "gpu_check"


def shell(title, script, fallback=None):
    return Step(title, ["sh", "-c", script], os.environ, fallback)


def results_of(steps, limit_s=60, **options):
    results = []
    run_part("part", steps, time.monotonic() + limit_s, results.append, **options)
    return results


def test_a_failed_step_gets_its_fallback_and_stops_no_other():
    spare = shell("spare", "true")
    results = results_of([shell("broken", "echo why >&2; exit 3", spare), shell("sound", "true", spare)])
    assert [(each.title, each.verdict) for each in results] == [
        ("broken", Verdict.FAILED),
        ("spare", Verdict.PASSED),
        ("sound", Verdict.PASSED),
    ]
    assert results[0].output == "why\nThe exit status was 3."


def test_an_installation_ends_at_its_first_failure():
    assert len(results_of([shell("broken", "false"), shell("later", "true")], stop_at_failure=True)) == 1


def test_a_step_that_hangs_is_ended_with_its_children_and_leaves_time_for_the_next():
    hanging = shell("hangs", "sleep 1000 & echo $!; wait", fallback=shell("hangs again", "sleep 1000"))
    first, again, last = results_of([hanging, shell("later", "true")], limit_s=3)
    assert (first.verdict, again.verdict, last.verdict) == (Verdict.TIMED_OUT, Verdict.TIMED_OUT, Verdict.PASSED)
    child = int(first.output)
    wait_until(lambda: not (psutil.pid_exists(child) and alive(psutil.Process(child))), timeout_s=10)


def test_the_report_is_whole_after_each_step_and_holds_any_output_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    report = Report(tmp_path / "new/report.md", ["serving"], simulated=True)
    steps = [shell("odd", r"printf '``` \377 /home/someone/x'"), shell("reads", f"cat {report.path}; false")]
    run_part("part", steps, time.monotonic() + 60, report.add)
    text = report.path.read_text()
    assert text.count("| part | odd | passed |") == 2
    assert "``````\n``` � ~/x\n``````" in text
    assert "| part | reads | FAILED |" in text
    assert "The GPU was simulated" in text
    assert not report.passed


def test_a_python_that_lacks_packages_is_told_how_to_bring_them(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    command = [tmp_path / "bare/bin/python", GPU_CHECK, "--work", tmp_path / "work", "--wheels", tmp_path / "none"]
    assert subprocess.run(command, capture_output=True, check=False).returncode == 1
    report = (tmp_path / "work/report.md").read_text()
    assert "fetch_wheels.py --python" in report
    assert "msgspec" in report
    assert "| serving |" not in report


@pytest.mark.parametrize(("cores", "counts"), [(1, [1]), (2, [1, 2]), (16, [1, 2, 4, 8, 16]), (6, [1, 2, 4, 6])])
def test_the_refiner_is_timed_from_one_core_to_all(cores, counts):
    assert core_counts(cores) == counts

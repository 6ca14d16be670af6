"""The package as users get it: outside the checkout, in an environment of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import tiny

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parent.parent


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "all"],
    ):
        call("git", *command, cwd=folder)
    return folder


def test_an_installed_copy_converts_launches_and_chats(repository, tmp_path, monkeypatch):
    """pip installs from a git URL by building this same wheel, so one build checks both ways of installing."""
    monkeypatch.setenv("RAPIDMOE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    checkpoint = tiny.write_checkpoint(tmp_path / "tiny", num_hidden_layers=1)
    call(sys.executable, "-m", "venv", "env")
    call("env/bin/pip", "wheel", "--no-deps", f"git+file://{repository}")
    (wheel,) = tmp_path.glob("rapidmoe-*.whl")
    call("env/bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel)

    output = call("env/bin/rapidmoe-launch", "--model", checkpoint, "--chat", "--context", 64, input="Hello\n/stats\n")
    assert "Last answer:" in output
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    assert not [name for name in ("launch", "shm", "models", "rapidmoe/__init__.py") if (packages / name).exists()]
    assert (packages / "rapidmoe/tokenizer/templates/deepseek_v4.jinja").is_file()
    page_files = {file.name for file in (ROOT / "coordinator/web/static").iterdir()} - {"types.d.ts"}
    assert {file.name for file in (packages / "rapidmoe/coordinator/web/static").iterdir()} == page_files
    shutil.rmtree("env")

"""The command line: flags, help, config files and progress."""

import io
import platform
import re
import subprocess
import sys
from importlib import metadata

import pytest
from support import TESTS

from twoaspect_jax import progress
from twoaspect_jax.commands.setting_flags import parse_with_config
from twoaspect_jax.commands.train import make_parser
from twoaspect_jax.config import as_recorded, flatten
from twoaspect_jax.errors import UserError
from twoaspect_jax.settings import FUNCTIONS, SETTINGS, check_settings

OWN_SETTINGS = """
from ml_collections.config_dict import placeholder
from neighbour_of_a_config import SHIFT
from twoaspect_jax.config import default_config

def get_config():
    config = default_config()
    with config.unlocked():
        config.model.shift = SHIFT
        config.mine = {"on": False, "name": "5%", "sizes": (1, 2), "later": placeholder(float)}
    return config
"""


def test_version(cli):
    assert cli("--version")[:2] == (0, f"twoaspect {metadata.version('twoaspect-jax')}\n")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
@pytest.mark.parametrize("own", [None, ""])
def test_training_asks_for_huge_pages_unless_the_user_has_chosen(own, tmp_path, monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    if own is not None:
        monkeypatch.setenv("GLIBC_TUNABLES", own)
    (tmp_path / "a b.py").write_text("import os\nprint(os.environ['GLIBC_TUNABLES'])\nexit()")
    command = [sys.executable, "-m", "twoaspect_jax", "train", "--config=a b.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed == ("glibc.malloc.hugetlb=1\n" if own is None else "\n")


def test_the_docs_and_the_help_have_each_settings_text(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    page, shown = (TESTS.parent / "docs/settings.md").read_text("utf-8"), cli("train", "--help")[1]
    rows = []
    for name, (default, meaning, may_change) in SETTINGS.items():
        default = "" if default is None else default
        rows.append(f"| `{name}`{' *' * may_change} | {default} | {meaning} |")
        words = re.split(r"\[", meaning)[0].replace("`", "")
        assert name in FUNCTIONS or re.search(rf"--config.{name} \S+\s+{re.escape(words)}", shown)
    assert [line for line in page.splitlines() if line.startswith("| `")] == rows


def test_a_configs_own_settings_get_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour_of_a_config.py").write_text("SHIFT = -1")
    (tmp_path / "mine.py").write_text(OWN_SETTINGS)
    flags = ["--config.mine.on", "--config.mine.sizes=3", "--config.mine.later=2"]
    parser = make_parser()
    _, config = parse_with_config(parser, [*flags, "--config", str(tmp_path / "mine.py")])
    assert config.mine.to_dict() == {"on": True, "name": "5%", "sizes": (3,), "later": 2.0}
    assert "--config.model.shift -1" in parser.format_help()
    check_settings(flatten(config), devices=1)

    with config.unlocked():
        config.mine.file = io.StringIO()
    with pytest.raises(UserError, match=r"mine\.file is a StringIO, which run\.json cannot"):
        as_recorded(config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def get_config():\n    return 1 / 0", "line 2: ZeroDivisionError"),
        ("def get_config(:", "SyntaxError"),
        ("import not_installed", "line 1: ModuleNotFoundError"),
        ("def get_config():\n    pass", "returns the config"),
        (
            "from twoaspect_jax.config import *\ndef get_config():\n    default_config().sead = 1",
            "line 3: AttributeError",
        ),
    ],
)
def test_a_mistake_in_a_config_file_is_named_with_its_line(tmp_path, cli, text, message):
    (tmp_path / "mine.py").write_text(text)
    status, _, errors = cli("train", "--config", tmp_path / "mine.py")
    assert status == 1 and "mine.py" in errors and message in errors


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_a_line_now_and_then_elsewhere(monkeypatch, terminal):
    clock, stream = [0.0], io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    with progress.progress_bar("Counting", "frames", total=100) as bar:
        for _ in range(100):
            clock[0] += 1
            bar.update()
            bar.clear()
    if terminal:
        assert stream.getvalue().count("\r") > 50
    else:
        counts = re.findall(r"Counting: (\d+)/100 frames \[[^\r\n]*\]\n", stream.getvalue())
        assert counts == ["30", "60", "90", "100"] and stream.getvalue().count("\n") == 4

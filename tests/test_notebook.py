"""The Colab notebook's own functions. .ci/colab/check.py runs all of it on Colab's packages."""

import subprocess
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from urllib.request import url2pathname

import nbformat
import pytest
from local_servers import serve
from support import TESTS


@pytest.fixture
def notebook():
    cells = nbformat.read(TESTS.parent / "tools" / "colab.ipynb", as_version=4).cells
    (helpers,) = (cell for cell in cells if "helpers" in cell.metadata.get("tags", ()))
    names = {}
    exec(helpers.source, names)
    return names


@pytest.fixture
def address_of(notebook, tmp_path):
    (tmp_path / "scratch").mkdir()
    return lambda source: notebook["project_address"](str(source), tmp_path / "scratch")


def write_zip(path, *names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, name)
    return path


def local(address):
    return Path(url2pathname(address.removeprefix("file://")))


@pytest.mark.parametrize("top", ["", "twoaspect-main/"])
def test_a_zip_installs_from_its_outermost_project(address_of, tmp_path, top):
    names = f"{top}tests/pyproject.toml", f"__MACOSX/{top}._pyproject.toml", f"{top}pyproject.toml"
    found = local(address_of(write_zip(tmp_path / "my copy.zip", *names)))
    assert (found / "pyproject.toml").read_text() == names[-1]


def test_a_link_to_a_renamed_wheel_gets_the_name_that_pip_needs(address_of, tmp_path):
    wheel = write_zip(tmp_path / "download", "twoaspect_jax-0.2.0.dist-info/WHEEL")
    (tmp_path / "page.html").write_text("<p>Sign in</p>")
    with serve(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        found = local(address_of(f"{server.address}/download?dl=1"))
        assert found.name == "twoaspect_jax-0.2.0-py3-none-any.whl"
        assert found.read_bytes() == wheel.read_bytes()
        with pytest.raises(ValueError, match="not to a page"):
            address_of(f"{server.address}/page.html")


def test_a_clone_and_its_git_url(address_of, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["commit", "--allow-empty", "--message=first"]):
        subprocess.run([*git, *arguments], check=True)
    url = tmp_path.as_uri()
    assert address_of(tmp_path) == url
    assert address_of(url) == address_of(f"git+{url}") == f"git+{url}"
    assert address_of(f"{url}@main") == f"git+{url}@main"


@pytest.mark.parametrize(("tpu", "extra"), [("", ""), ("1", "[tpu]")])
def test_an_empty_variable_is_no_tpu(notebook, monkeypatch, tpu, extra):
    monkeypatch.setenv("COLAB_TPU_1VM", tpu)
    monkeypatch.setenv("PATH", "")
    notebook["installed"] = lambda _: False
    assert notebook["accelerator_extra"]() == extra


def test_a_failed_command_stops_the_notebook(notebook, capsys):
    with pytest.raises(RuntimeError, match="failed"):
        notebook["python"]("-c", "import sys; sys.exit(sys.argv[1])", "$HOME {1}")
    assert capsys.readouterr().out == "$HOME {1}\n"

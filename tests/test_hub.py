"""Downloads, by Hugging Face's own client from a server on loopback."""

import hashlib

import pytest
from huggingface_hub import constants, file_download
from local_servers import Hub, serve
from support import tiny_config

from twoaspect_jax.errors import UserError
from twoaspect_jax.training.start import initial_model
from twoaspect_jax.weights import hub
from twoaspect_jax.weights.loading import load_model, names_a_model

COMMIT, FILES = "c0ffee" + "0" * 34, ("config.json", "model.safetensors")


@pytest.fixture
def server(model_folder, tmp_path, monkeypatch):
    files = {("someone/affect", name): (model_folder / name).read_bytes() for name in FILES}
    with serve(Hub, files=files, commit=COMMIT, requests=[]) as server:
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / ".hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.chdir(tmp_path)
        yield server


def fetched(server):
    return [path for method, path in server.requests if method == "GET" and "/resolve/" in path]


@pytest.mark.parametrize(
    ("name", "revision"), [("someone/affect", "main"), ("hf://someone/affect@v2", "v2")]
)
def test_a_models_files_come_from_one_commit(server, name, revision):
    assert names_a_model(name) and load_model(name).whole
    assert fetched(server) == [
        f"/someone/affect/resolve/{revision}/config.json",
        f"/someone/affect/resolve/{COMMIT}/model.safetensors",
    ]


def test_a_timeout_of_decades_works(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert load_model("someone/affect").whole


def test_default_weights_are_pinned_and_no_local_folder_hides_them(server, tmp_path):
    repository = "timm/inception_v3.tv_in1k"
    (tmp_path / repository).mkdir(parents=True)
    with pytest.raises(UserError, match="could not be downloaded"):
        initial_model(tiny_config("", model__backbone="inception", model__image_size=64))
    commit = hub.default_revisions()[repository]
    assert len(commit) == 40
    assert ("HEAD", f"/{repository}/resolve/{commit}/config.json") in server.requests


@pytest.mark.parametrize("name", ["runs/mtl", "run/mtl", "rusn/mtl", "Models/best", "stduy/seed-1"])
def test_a_mistyped_path_is_not_sent_anywhere(server, tmp_path, name):
    (tmp_path / "study").mkdir()
    with pytest.raises(UserError, match=f"{name} is not a model.*hf://"):
        load_model(name)
    assert server.requests == [] and not names_a_model(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "someone/gated",
            r"Accept its terms at https://huggingface.co/someone/gated.*hf auth login",
        ),
        ("someone/absent", r"Check the name.*private.*hf auth login"),
        ("someone/blocked", "Blocked by your proxy"),
    ],
)
def test_errors_keep_their_cause(server, name, message):
    with pytest.raises(UserError, match=message):
        load_model(name)


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("name", FILES)
def test_a_bad_cached_file_is_fetched_again(server, monkeypatch, name, links):
    monkeypatch.setattr(file_download, "are_symlinks_supported", lambda *_, **__: links)
    file = hub.download_folder("someone/affect", FILES, "give up") / name
    good = file.read_bytes()
    file.write_bytes(good[:-9] + bytes(9 if links else 0))  # without links, no checksum is known
    server.requests.clear()
    for _ in range(2):
        load_model("someone/affect")
    assert file.read_bytes() == good and len(fetched(server)) == 1


def test_a_file_that_never_has_its_checksum_is_refused(server):
    with pytest.raises(UserError, match="expected SHA-256"):
        hub.download("someone/affect", FILES[1], "give up", sha256=hashlib.sha256().hexdigest())
    assert len(fetched(server)) == 2

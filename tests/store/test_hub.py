"""The real huggingface_hub client against a stand-in server on loopback."""

import base64
import hashlib
import json
import re
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import torch
from huggingface_hub import ModelCard, constants, file_download, utils
from safetensors.torch import save
from torch.testing import assert_close

from capsie_hub import CapsIE, CapsIEError, Gallery
from capsie_hub.samples import load_samples
from capsie_hub.store.backbones import pretrained_encoder_weights
from capsie_hub.store.registry import find_model
from capsie_hub.store.zoo import ZOO, Backbone
from capsie_release.bundle import write_weights
from helpers.tiny import skip_offline, tiny_model


class StandInHub(BaseHTTPRequestHandler):
    """The server's `commits` map an id to the files of the one repository, org/name."""

    def log_message(self, *args):
        pass

    def answer(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        is_cut = self.server.cut and self.server.cut in self.path
        self.wfile.write(b"" if self.command == "HEAD" or is_cut else body)

    def do_POST(self):
        body, commits = self.rfile.read(int(self.headers["Content-Length"])), self.server.commits
        repository = f"{constants.ENDPOINT}/org/name"
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer({"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]})
        elif "/commit/" in self.path:
            added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            commit = f"{len(commits) + 1:040x}"
            commits[commit] = {file["path"]: base64.b64decode(file["content"]) for file in added}
            self.answer({"commitOid": commit, "commitUrl": f"{repository}/commit/{commit}"})
        else:  # creating the repository, and validating the card
            if self.path.endswith("/create"):
                self.server.creations.append(json.loads(body))
            self.answer({"url": repository})

    def do_GET(self):
        if self.path.startswith("/api/models/org/name"):
            return self.answer({"id": "org/name", "private": self.server.is_private})
        if "/resolve/" not in self.path:
            return self.answer({}, 404)
        _, _, name, _, revision, file = self.path.split("/")
        commit = max(self.server.commits, default="") if revision == "main" else revision
        if name != "name":
            return self.answer({}, 401, X_Error_Code="GatedRepo" if name == "gated" else "RepoNotFound")
        if commit not in self.server.commits:
            return self.answer({}, 404, X_Error_Code="RevisionNotFound")
        if (content := self.server.commits[commit].get(file)) is None:
            return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        self.server.requested.add(file)
        return self.answer(content, ETag=f'"{hashlib.sha256(content).hexdigest()}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


def forget_sessions():
    """Clients before 1.0 read the offline switch when they make a session."""
    if hasattr(utils, "reset_sessions"):
        utils.reset_sessions()


def set_offline(monkeypatch, offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    forget_sessions()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandInHub)
    server.commits, server.requested = {}, set()
    server.creations = []
    server.is_private = False
    server.cut = None  # answers to paths that hold this break off
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, file_download):  # older clients copy the template when they are imported
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    resolve = socket.getaddrinfo

    def only_the_stand_in(host, port, *args, **kwargs):
        if (host, port) != server.server_address:
            pytest.fail(f"The client went past the stand-in, to {host}.")
        return resolve(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    set_offline(monkeypatch, False)
    monkeypatch.setenv("HF_TOKEN", "stand-in")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    forget_sessions()


def test_push_is_one_commit_and_loads_by_revision_and_offline(hub, monkeypatch, tmp_path):
    old, new = tiny_model(seed=0), tiny_model(seed=1)
    first = old.push_to_hub("org/name")
    (tmp_path / "card.md").write_text("# Mine\n")
    second = new.push_to_hub("org/name", card=tmp_path / "card.md")
    assert [sorted(files) for files in hub.commits.values()] == [["README.md", "config.json", "model.safetensors"]] * 2
    assert ModelCard(hub.commits[first]["README.md"].decode()).data.library_name == "capsie"
    assert hub.commits[second]["README.md"] == b"# Mine\n"
    hub.commits[second]["model.py"] = b"raise SystemExit"
    for offline in (False, True):
        set_offline(monkeypatch, offline)
        assert_close(CapsIE.from_pretrained("org/name").state_dict(), new.state_dict())
        assert_close(CapsIE.from_pretrained("org/name", revision=first).state_dict(), old.state_dict())
    assert hub.requested == {"config.json", "model.safetensors"}


def test_private_weights_never_reach_a_public_repository(hub):
    model = tiny_model()
    with pytest.raises(CapsIEError, match="is public"):
        model.push_to_hub("org/name", private=True)
    assert not hub.commits
    hub.is_private = True
    model.push_to_hub("org/name", private=True)
    model.push_to_hub("org/name")
    assert len(hub.commits) == 2
    assert [bool({"private", "visibility"} & set(request)) for request in hub.creations] == [True, True, False]


@pytest.mark.parametrize(
    ("repository", "revision", "message"),
    [
        ("org/missing", None, "RepositoryNotFound"),
        ("org/gated", None, "GatedRepo"),
        ("org/name", "v9", "RevisionNotFound.*v9"),
        ("org/name", None, "EntryNotFound.*config.json"),
    ],
)
def test_each_failure_has_its_message(hub, repository, revision, message):
    hub.commits["1" * 40] = {"pytorch_model.bin": b""}
    with pytest.raises(CapsIEError, match=message):
        CapsIE.from_pretrained(repository, revision=revision)


def test_offline_and_not_cached(hub, monkeypatch):
    set_offline(monkeypatch, True)
    with pytest.raises(CapsIEError, match=r"could not be downloaded.*connection"):
        CapsIE.from_pretrained("org/name")


def in_transformers_layout(encoder):
    tensors = {"embeddings.mask_token": torch.zeros(1)}
    names = {
        "^cls_token": "embeddings.cls_token",
        "^pos_embed": "embeddings.position_embeddings",
        "^patch_embed.proj": "embeddings.patch_embeddings.projection",
        "^norm": "layernorm",
        "^blocks": "encoder.layer",
        "attn.proj": "attention.output.dense",
    }
    for name, tensor in encoder.state_dict().items():
        for ours, theirs in names.items():
            name = re.sub(ours, theirs, name)
        if "qkv" in name:
            for part, values in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                tensors[name.replace("attn.qkv", f"attention.attention.{part}")] = values.clone()
        else:
            tensors[name] = tensor.contiguous()
    return save(tensors)


@pytest.fixture
def on_a_backbone(hub, tmp_path, monkeypatch):
    """A model that the zoo knows as capsie-test, with its head in the package and its encoder on the Hub."""
    model = tiny_model(encoder="test_vit", image_size=160)
    content = in_transformers_layout(model.encoder)
    hub.commits["1" * 40] = {"model.safetensors": content}
    checksum = hashlib.sha256(content).hexdigest()
    backbone = Backbone(repo_id="org/name", revision="1" * 40, sha256=checksum, size=len(content))
    weights = replace(ZOO["capsie-dino.v1"], name="capsie-test.v1", backbone=backbone)
    monkeypatch.setitem(ZOO, weights.name, weights)
    monkeypatch.setattr("capsie_hub.store.registry.WEIGHTS_FOLDER", tmp_path / "weights")
    with monkeypatch.context() as patch:
        (tmp_path / "model.safetensors").write_bytes(content)
        patch.setenv("CAPSIE_BACKBONE", str(tmp_path))
        write_weights({weights: model}, tmp_path / "weights")
        with pytest.raises(CapsIEError, match="whole encoder frozen"):
            write_weights({weights: tiny_model(seed=1, encoder="test_vit", image_size=160)}, tmp_path / "weights")
    monkeypatch.delenv("CAPSIE_BACKBONE", raising=False)
    return model


def test_a_backbone_is_downloaded_once_and_is_part_of_the_fingerprint(on_a_backbone, hub, monkeypatch):
    assert ZOO["capsie-test.v1"].backbone.sha256 in find_model("capsie-test").checksums.values() and not hub.requested
    assert_close(CapsIE.from_pretrained("capsie-test").state_dict(), on_a_backbone.state_dict())
    monkeypatch.setattr("socket.socket.connect", lambda *args: pytest.fail("used the network"))
    monkeypatch.setattr("socket.socket.send", lambda *args: pytest.fail("used the network"))
    assert_close(CapsIE.from_pretrained("capsie-test").state_dict(), on_a_backbone.state_dict())


def test_offline_a_backbone_needs_a_true_local_copy_and_a_saved_folder_none(on_a_backbone, tmp_path, monkeypatch):
    set_offline(monkeypatch, True)
    with pytest.raises(CapsIEError, match=r"resolve/1{40}/model.safetensors .*CAPSIE_BACKBONE.*--model capsie-32"):
        CapsIE.from_pretrained("capsie-test")
    monkeypatch.setenv("CAPSIE_BACKBONE", str(tmp_path / "model.safetensors"))
    model = CapsIE.from_pretrained("capsie-test")
    model.save_pretrained(tmp_path / "saved")
    Gallery(model).save(tmp_path / "gallery")
    (tmp_path / "model.safetensors").write_bytes(b"other")
    with pytest.raises(CapsIEError, match="checksum"):
        CapsIE.from_pretrained("capsie-test")
    for loaded in (CapsIE.from_pretrained(tmp_path / "saved"), Gallery.load(tmp_path / "gallery").model):
        assert_close(loaded.state_dict(), on_a_backbone.state_dict())


def test_a_cut_transfer_is_named(on_a_backbone, hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's own attempts
    hub.commits["2" * 40] = hub.commits[tiny_model().push_to_hub("org/name")]  # the highest id is the latest
    hub.cut = "safetensors"
    for name in ("org/name", "capsie-test"):
        with pytest.raises(CapsIEError, match=r"could not be downloaded.* \(\w+: "):
            CapsIE.from_pretrained(name)
    hub.cut = "/commit/"
    with pytest.raises(CapsIEError, match=r"may not have been uploaded \(\w+: "):
        tiny_model(seed=1).push_to_hub("org/name")


def test_a_cache_that_cannot_be_written_is_named(on_a_backbone, hub, tmp_path, monkeypatch):
    hub.commits["1" * 40]["config.json"] = b"{}"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "model.safetensors/cache"))
    for name in ("org/name", "capsie-test"):
        with pytest.raises(CapsIEError, match=r"Not a directory.*HF_HOME"):
            CapsIE.from_pretrained(name)


def test_the_real_dinov2_loads_strictly_and_tells_objects_apart():
    encoder = timm.create_model("vit_small_patch14_dinov2", img_size=70, num_classes=0).eval()
    encoder.load_state_dict(skip_offline(pretrained_encoder_weights, "vit_small_patch14_dinov2", "lvd142m", 70))
    pixels = torch.cat([torch.from_numpy(sample.images[:4]) for sample in load_samples().values()])
    with torch.no_grad():
        batch = torch.nn.functional.interpolate(pixels.permute(0, 3, 1, 2) / 255, 70, mode="area")
        features = torch.nn.functional.normalize(encoder((batch - 0.45) / 0.225))
    nearest = (features @ features.T).fill_diagonal_(-1).argmax(1)
    assert (nearest // 4 == torch.arange(16) // 4).float().mean() > 0.7  # chance is 0.2

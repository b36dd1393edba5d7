"""The ways people get the package, each in a fresh interpreter outside the checkout."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from helpers.paths import ROOT

# Hides the checkout that an editable install points to, the network, and what `pip install timm` does not bring.
PRELUDE = f"""
import socket, sys
sys.path[:] = [path for path in sys.path if path not in ({str(ROOT)!r}, {str(ROOT / "training")!r})]
sys.modules.update(dict.fromkeys(["scipy", "numba", "trimesh", "matplotlib", "pillow_heif", "onnxruntime"]))
def refuse(*args, **kwargs):
    raise AssertionError("used the network")
socket.socket.connect = socket.getaddrinfo = refuse
import torch
"""


def run(*command, cwd=ROOT):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of one commit, so that uncommitted work is tested too."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "core.compression=0"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.mark.slow
def test_torch_hub_from_its_cache_and_from_a_local_folder(repository, tmp_path):
    run("git", "archive", "--prefix=org_capsie_main/", "-o", tmp_path / "main.tar", "HEAD", cwd=repository)
    run("tar", "xf", "main.tar", cwd=tmp_path)
    script = f"""
import pathlib, shutil
sys.modules["tyro"] = None
torch.hub.set_dir({str(tmp_path)!r})
options = dict(trust_repo=True, skip_validation=True)
assert torch.hub.list("org/capsie:main", **options) == [
    "capsie16", "capsie32", "capsie64", "capsie_dino", "capsie_dino_224", "capsie_dino_paper"
]
model = torch.hub.load("org/capsie:main", "capsie32", **options)
assert model.name == sys.modules["capsie_hub"].store.zoo.resolve_name("capsie-32") != "capsie-32"
assert "org_capsie_main" in sys.modules["capsie_hub"].__file__ and not model.training
image = torch.rand(3, 80, 80)
assert model.poses(image).shape == (1, 32, 4, 4) and model.relative_rotation(image, image)[0, 3] > 0.999
from capsie_hub import Gallery, Probe  # imported only now, when the repository has left sys.path
assert Gallery(model, image).search(image).keys == [[0]]

other = pathlib.Path(shutil.copytree({str(repository)!r}, "other", ignore=shutil.ignore_patterns(".git", "tests")))
assert torch.hub.load("other", "capsie32", source="local").config == model.config
config = other / f"capsie_hub/weights/{{model.name}}.json"
config.write_text(config.read_text().replace('safetensors": "', 'safetensors": "0'))
try:
    torch.hub.load("other", "capsie32", source="local")
    raise AssertionError("took the first copy's weights")
except RuntimeError as error:
    assert "already imported" in str(error)

for name in [name for name in sys.modules if name.startswith("capsie_hub")]:
    del sys.modules[name]
for capsules in (16, 64):
    trained = torch.hub.load({str(repository)!r}, f"capsie{{capsules}}", source="local", tag="v1")
    assert trained.activations(image).shape == (1, capsules) and trained.projector.routing.route_weight.any()
untrained = torch.hub.load({str(repository)!r}, "capsie64", source="local", tag="v1", pretrained=False)
assert untrained.config == trained.config and not untrained.projector.routing.route_weight.any()
assert sys.modules["capsie_hub"].__file__.startswith({str(repository)!r})
"""
    run(sys.executable, "-c", PRELUDE + script, cwd=tmp_path)


@pytest.fixture(scope="module")
def site(repository, tmp_path_factory):
    """The package as pip installs it from git."""
    site = tmp_path_factory.mktemp("installed") / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    run(*pip, "--target", site, f"git+{repository.as_uri()}", cwd=site.parent)
    return site


@pytest.mark.slow
def test_the_wheel_holds_what_pip_installs_from_git(repository, site, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=repository)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        packed = {name for name in wheel.namelist() if not name.endswith("/RECORD")}  # which pip rewrites
        assert [name for name in packed if wheel.read(name) != (site / name).read_bytes()] == []
    assert {path.relative_to(site).as_posix() for path in site.glob("capsie_*/**/*.*")} <= packed


@pytest.mark.slow
def test_installed_package_runs_the_demo(site, tmp_path):
    packages = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert packages == {"bin", "capsie_hub", "capsie_train"}
    script = f"""
import runpy
sys.path.insert(0, {str(site)!r})
import capsie_hub
assert capsie_hub.__file__.startswith({str(site)!r})
assert capsie_hub.CapsIE.from_pretrained("capsie-64").poses(torch.rand(2, 3, 64, 64)).shape == (2, 64, 4, 4)
sys.argv = ["capsie", "demo"]
runpy.run_path({str(site / "bin/capsie")!r}, run_name="__main__")
"""
    printed = run(sys.executable, "-c", PRELUDE + script, cwd=tmp_path)
    assert "Wrote capsie-demo.png" in printed and int(re.search(r"top 5: (\d+)%", printed)[1]) > 50
    assert (tmp_path / "capsie-demo.png").stat().st_size > 10_000

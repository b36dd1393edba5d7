"""Models on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, hf_hub_download

from capsie_hub.errors import CapsIEError
from capsie_hub.store.storage import CONFIG_NAME, Manifest, read_config, read_manifest


def download_model(repo_id: str, revision: str | None) -> Manifest:
    """Fetch the config, then the files that it lists from the same commit, or find them in the cache."""
    failure = f"{repo_id} is no folder, and could not be downloaded from the Hub"
    remedy = "Check the name, the connection and the cache in HF_HOME. If it is private or gated, run `hf auth login`."
    with reported_as(failure, remedy):
        snapshot = Path(hf_hub_download(repo_id, CONFIG_NAME, revision=revision)).parent
        for file in read_config(snapshot / CONFIG_NAME, "model").checksums:
            hf_hub_download(repo_id, file, revision=snapshot.name)
    return read_manifest(snapshot, "model")


def upload_model(folder: Path, repo_id: str, *, private: bool | None) -> str:
    """Upload a model folder in one commit, and return the commit's id."""
    with reported_as(f"{repo_id} may not have been uploaded", "Check the connection, and log in with `hf auth login`."):
        api = HfApi()
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if private and not api.repo_info(repo_id).private:  # create_repo leaves an existing repository as it is
            raise CapsIEError(
                f"{repo_id} exists and is public, so nothing was uploaded. Make it private on the Hub, or choose "
                "another name."
            )
        files = [CommitOperationAdd(path.name, path) for path in sorted(folder.iterdir())]
        return api.create_commit(repo_id, files, commit_message="Upload a CapsIE model").oid


@contextmanager
def reported_as(failure: str, remedy: str) -> Iterator[None]:
    """The Hub's client raises the errors of its HTTP library and its downloader, which have no common base."""
    try:
        yield
    except CapsIEError:
        raise
    except Exception as error:
        raise CapsIEError(f"{failure} ({type(error).__name__}: {' '.join(str(error).split())}). {remedy}") from error

"""Models on the Hugging Face Hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, errors, hf_hub_download

from capsie_hub.errors import CapsIEError
from capsie_hub.store.storage import CONFIG_NAME, Manifest, read_config, read_manifest
from capsie_hub.store.transfer_errors import download_failure, transfer_failure


def download_model(repo_id: str, revision: str | None) -> Manifest:
    """Fetch the config, then the files that it lists from the same commit, or find them in the cache."""
    with _explained(repo_id, revision, lambda error: f"could not be downloaded. {download_failure(error)}"):
        snapshot = Path(hf_hub_download(repo_id, CONFIG_NAME, revision=revision)).parent
        for file in read_config(snapshot / CONFIG_NAME, "model").checksums:
            hf_hub_download(repo_id, file, revision=snapshot.name)
    return read_manifest(snapshot, "model")


def upload_model(folder: Path, repo_id: str, *, private: bool | None) -> str:
    """Upload a model folder in one commit, and return the commit's id."""
    with _explained(repo_id, None, lambda error: f"may not have been uploaded. {transfer_failure(error)}"):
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
def _explained(repo_id: str, revision: str | None, other_failure: Callable[[Exception], str]) -> Iterator[None]:
    log_in = "log in with `hf auth login`"
    try:
        yield
    except errors.GatedRepoError:
        raise CapsIEError(
            f"The Hub repository {repo_id} is gated. Accept its terms on its page, and {log_in}."
        ) from None
    except errors.RepositoryNotFoundError:
        raise CapsIEError(
            f"{repo_id} was not found, as a folder or on the Hub. Check the name; if private, {log_in}."
        ) from None
    except errors.RevisionNotFoundError:
        raise CapsIEError(
            f"{repo_id} has no revision {revision!r}. Pass a branch, tag or commit that exists."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        raise CapsIEError(
            f"{repo_id} is no folder and is not cached, and the Hub is offline or out of reach. "
            "Check the name and the connection, and unset HF_HUB_OFFLINE."
        ) from None
    except errors.EntryNotFoundError:
        raise CapsIEError(f"{repo_id} lacks {CONFIG_NAME} or the weights it lists. Choose a CapsIE model.") from None
    except (errors.HFValidationError, errors.HfHubHTTPError) as error:
        raise CapsIEError(f"The Hub refused {repo_id} ({error}). Check the name, and {log_in}.") from None
    except CapsIEError:
        raise
    except Exception as error:
        raise CapsIEError(f"{repo_id} {other_failure(error)}") from error

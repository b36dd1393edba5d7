"""Why a download or an upload failed. The Hub's client raises its HTTP library's errors, which differ by version."""

import errno

from huggingface_hub import constants

_OF_THE_DISK = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOTDIR, errno.EEXIST)


def download_failure(error: BaseException) -> str:
    """The cause and its remedy, as sentences."""
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set. Run this once without it."
    for cause in _causes(error):
        # The Xet downloader gives the system's error only as text.
        if getattr(cause, "errno", None) in _OF_THE_DISK or any(f"(os error {n})" in str(cause) for n in _OF_THE_DISK):
            return (
                f"The cache {constants.HF_HUB_CACHE} cannot be written ({cause}). "
                "Check its permissions and free space, or point HF_HOME at another folder."
            )
    return transfer_failure(error.__cause__ or error)


def transfer_failure(error: BaseException) -> str:
    return f"The transfer failed ({type(error).__name__}: {error}). Check the connection, and try again."


def _causes(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain

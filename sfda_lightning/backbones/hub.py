"""Read a Hub repository's files, and explain why a download failed."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HFValidationError

_DOWNLOAD_LIBRARIES = ("huggingface_hub", "httpx", "requests", "urllib")
_LOGIN_ADVICE = "log in with `hf auth login` or set HF_TOKEN"


def download_model_config(name: str) -> dict[str, Any]:
    """Return the config.json of ``OWNER/REPO`` or ``OWNER/REPO@REVISION``."""
    return json.loads(_download_file(name, "config.json").read_bytes())


def download_optional_file(name: str, filename: str) -> Path | None:
    """Return None if the repository has no such file, or offline if the cache has none."""
    try:
        return _download_file(name, filename)
    except EntryNotFoundError:
        return None
    except Exception as error:
        reason = explain_download_error(error) or error
        raise OSError(f"Could not download {filename} of {name}: {reason}") from error


def _download_file(name: str, filename: str) -> Path:
    repository, _, revision = name.partition("@")
    return Path(hf_hub_download(repository, filename, revision=revision or None))


def explain_download_error(error: BaseException | None) -> str | None:
    """Return the reason and the fix, or None if no download is among the causes of ``error``."""
    causes = []
    while error is not None:
        if type(error).__module__.startswith(_DOWNLOAD_LIBRARIES):
            causes.append(error)
        error = error.__cause__
    # The Hub's client wraps some HTTP errors, such as a rate limit, in a connection error.
    for cause in causes:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, HFValidationError):
            return "it is neither an existing directory nor a repository name like OWNER/REPO."
        if isinstance(cause, GatedRepoError):
            return f"the repository is gated. Request access on its page, then {_LOGIN_ADVICE}."
        if status in (401, 403, 404):
            return (
                f"it or one of its files does not exist, or access is denied (HTTP {status}). "
                f"Check the name. If it is private or your token has expired, {_LOGIN_ADVICE}."
            )
        if status == 429:
            return f"the Hub's rate limit is reached (HTTP 429). Retry later, or {_LOGIN_ADVICE}."
        if status is not None:
            return f"the server returned HTTP {status}. Retry later."
    if not causes:
        return None
    return (
        "it is not in the cache. Check the name and your connection to huggingface.co. To work "
        "offline, fetch it on another machine with `hf download` and pass `local-dir:DIRECTORY`. "
        f"({type(causes[0]).__name__})"
    )

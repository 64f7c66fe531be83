"""Words the errors of the Hub's client for the user."""

import errno
import re
import urllib.request
from collections.abc import Mapping

from huggingface_hub import constants, errors

from llamaserve.core.units import format_duration
from llamaserve.registry.repo import RepoRef
from llamaserve.registry.search_words import search_command

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def explain(ref: RepoRef, error: Exception) -> str:
    """Returns a message for the user that names the error's cause and its fix."""
    match error:
        case errors.GatedRepoError():
            return explain_gate(ref.repo)
        case errors.RepositoryNotFoundError():
            return (
                f"There is no repo {ref.repo} on the Hub. Check the name; if it is private, {_LOG_IN}. "
                f"`{search_command(ref.repo)}` looks for others."
            )
        case errors.RevisionNotFoundError():
            return f"{ref.repo} has no branch, tag or commit {ref.revision!r}."
        case errors.HfHubHTTPError():
            status = error.response.status_code
            fix = f"Check the name and your access; to log in, {_LOG_IN}" if 400 < status < 405 else "Try again later"
            return f"The Hub answered {status} for {ref.repo}. {fix}."
        case errors.OfflineModeIsEnabled():
            return f"{ref} is not downloaded, and HF_HUB_OFFLINE is set. Unset it to download the model."
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EFBIG | errno.EACCES | errno.EROFS | errno.ENOTDIR):
            return (
                f"{ref} can't be saved in {error.filename or constants.HF_HUB_CACHE}: {error.strerror}. "
                "Make room there, or set HF_HUB_CACHE to another folder."
            )
    return _explain_connection(f"{ref} can't be downloaded", error)


def explain_gate(repo: str) -> str:
    return f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then {_LOG_IN}."


def explain_outage(error: Exception) -> str:
    """Returns the message for a question that got no answer from the Hub, or none that can be read."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "The Hub is not asked, since HF_HUB_OFFLINE is set."
    return _explain_connection("The Hub can't be reached", error)


def explain_rate_limit(headers: Mapping[str, str]) -> str:
    """Returns the message for a 429, with the wait that its `RateLimit` or `Retry-After` header gives."""
    wait = re.search(r"(?:^|;\s*t=)(\d{1,6})\b", headers.get("RateLimit") or headers.get("Retry-After", ""))
    when = f"in {format_duration(int(wait[1]))}" if wait else "in a few minutes"
    return f"The Hub's rate limit is reached. Try again {when}. For a higher limit, {_LOG_IN}."


def _explain_connection(failure: str, error: Exception) -> str:
    reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    if proxy := _proxy_for(constants.ENDPOINT):
        return (
            f"{failure} through the proxy at {proxy}: {reason}. Check that it is running and speaks "
            "HTTP or SOCKS5, or exempt the Hub with NO_PROXY."
        )
    return f"{failure}: {reason}. Check the connection and try again."


def _proxy_for(url: str) -> str | None:
    """Returns the host and port of the proxy that a request goes through, without any password."""
    scheme, _, rest = url.partition("://")
    proxies = urllib.request.getproxies()
    address = proxies.get(scheme) or proxies.get("all")
    if not address or urllib.request.proxy_bypass(rest.partition("/")[0]):
        return None
    return address.rpartition("@")[2].rpartition("://")[2].rstrip("/")

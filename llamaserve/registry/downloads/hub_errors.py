"""Words the errors of the Hub's client for the user."""

import errno
import urllib.request

from huggingface_hub import constants, errors

from llamaserve.registry.repo import RepoRef


def explain(ref: RepoRef, error: Exception) -> str:
    """Returns a message for the user that names the error's cause and its fix."""
    log_in = "run `hf auth login` or set HF_TOKEN"
    match error:
        case errors.GatedRepoError():
            return f"{ref.repo} is gated. Accept its terms at {constants.ENDPOINT}/{ref.repo}, then {log_in}."
        case errors.RepositoryNotFoundError():
            return f"There is no repo {ref.repo} on the Hub. Check the name; if it is private, {log_in}."
        case errors.RevisionNotFoundError():
            return f"{ref.repo} has no branch, tag or commit {ref.revision!r}."
        case errors.HfHubHTTPError():
            status = error.response.status_code
            fix = f"Check the name and your access; to log in, {log_in}" if 400 < status < 405 else "Try again later"
            return f"The Hub answered {status} for {ref.repo}. {fix}."
        case errors.OfflineModeIsEnabled():
            return f"{ref} is not downloaded, and HF_HUB_OFFLINE is set. Unset it to download the model."
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EFBIG | errno.EACCES | errno.EROFS | errno.ENOTDIR):
            return (
                f"{ref} can't be saved in {error.filename or constants.HF_HUB_CACHE}: {error.strerror}. "
                "Make room there, or set HF_HUB_CACHE to another folder."
            )
    reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    if proxy := _proxy_for(constants.ENDPOINT):
        return (
            f"{ref} can't be downloaded through the proxy at {proxy}: {reason}. Check that it is running and speaks "
            "HTTP or SOCKS5, or exempt the Hub with NO_PROXY."
        )
    return f"{ref} can't be downloaded: {reason}. Check the connection and try again."


def _proxy_for(url: str) -> str | None:
    """Returns the host and port of the proxy that a request goes through, without any password."""
    scheme, _, rest = url.partition("://")
    proxies = urllib.request.getproxies()
    address = proxies.get(scheme) or proxies.get("all")
    if not address or urllib.request.proxy_bypass(rest.partition("/")[0]):
        return None
    return address.rpartition("@")[2].rpartition("://")[2].rstrip("/")

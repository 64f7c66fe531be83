"""Sets up the Hub's client for questions whose answer someone is waiting for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from llamaserve.core.errors import LlamaserveError, ModelUnavailable
from llamaserve.registry.downloads.hub import normalize_socks_proxies
from llamaserve.registry.downloads.hub_errors import explain, explain_outage, explain_rate_limit
from llamaserve.registry.repo import HubUnavailable, RepoRef

_TIMEOUT_SECONDS = 5  # chosen by hand


class _ImpatientClient(httpx.Client):
    """Fails at once where the Hub's client would try again for half a minute, or sleep until a rate limit ends."""

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        request.extensions["timeout"] = httpx.Timeout(_TIMEOUT_SECONDS).as_dict()
        try:
            response = super().send(request, **options)
        except (httpx.TransportError, errors.OfflineModeIsEnabled) as error:
            raise HubUnavailable(explain_outage(error)) from None
        if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
            raise HubUnavailable(explain_rate_limit(response.headers))
        if response.is_server_error:
            raise HubUnavailable(f"The Hub answered {response.status_code}. Try again later.")
        return response


def set_up_client() -> None:
    """Makes every call of the Hub's client in this process an impatient one."""
    normalize_socks_proxies()
    hooks = hf.get_session().event_hooks
    hf.set_client_factory(lambda: _ImpatientClient(event_hooks=hooks, follow_redirects=True))


@contextmanager
def explained(ref: RepoRef) -> Iterator[None]:
    """Turns the client's errors in the enclosed code into ours. Those that say nothing of the repo are outages."""
    try:
        yield
    except LlamaserveError:
        raise
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise ModelUnavailable(explain(ref, error)) from None
    except errors.HfHubHTTPError as error:
        raise HubUnavailable(explain(ref, error)) from None
    except Exception as error:  # the client's errors change between versions
        raise HubUnavailable(explain_outage(error)) from error

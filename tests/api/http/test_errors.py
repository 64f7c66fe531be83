import pytest

from llamaserve.api.http.errors import error_response
from llamaserve.core.errors import BadModelFile, LlamaserveError, QueueFull, WorkerDied


@pytest.mark.parametrize(
    ("error", "status", "advice"),
    [
        (QueueFull, 429, {"retry-after": "1"}),
        (BadModelFile, 503, {"x-should-retry": "false"}),
        (WorkerDied, 503, {}),
        (LlamaserveError, 500, {}),
    ],
)
def test_a_client_learns_whether_to_try_again(error, status, advice):
    response = error_response(error("Why."))
    assert response.status_code == status
    assert {name: value for name, value in response.headers.items() if "retry" in name} == advice

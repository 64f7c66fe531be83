import pytest

from tests.acceptance import agent_cases, cases
from tests.acceptance.runner import fault
from tests.support.server import serve

CASES = cases.CASES + agent_cases.CASES


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {case.name: {"path": case.model, "idle_unload": "2s"} for case in CASES}
    with serve(tmp_path_factory.mktemp("gauntlet"), models) as server:
        yield server


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.group}/{case.name}")
def test_gauntlet(server, case):
    assert fault(server.openai, case) is None

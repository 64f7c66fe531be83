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


def as_parameter(case):
    """Each case starts a worker, so only the first of each group is quick."""
    first = next(each for each in CASES if each.group == case.group)
    return pytest.param(case, id=f"{case.group}/{case.name}", marks=() if case is first else pytest.mark.slow)


@pytest.mark.parametrize("case", [as_parameter(case) for case in CASES])
def test_gauntlet(server, case):
    assert fault(server.openai, case) is None

import pytest

from tests.support.browser import chromium, open_tab, profile
from tests.support.projectors import write_seeing_model
from tests.support.scripts import ALTERNATE, CHATML_OPEN, CHATML_TURN, agent, chatml, turns
from tests.support.server import serve

HOSTILE = ("<script>window.pwned = 1</script>", "<img src=x onerror='pwned = 1'>", " ![a](http://a.test/a.png)")
WITHOUT_END = {"loop_guard": False, "context": 131072}


@pytest.fixture(scope="module")  # Playwright holds the thread's event loop, which other modules need
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    thoughts = chatml("<think>", "hmm ", loop_from=1, template=agent().template, context=131072)
    models = {
        "hello": chatml("Hello", " **there**", "!"),
        "endless": {"path": chatml("```python\nx = 1\n```\n", "and on ", loop_from=1, context=131072), **WITHOUT_END},
        "hostile": chatml(*HOSTILE),
        "thinker": agent("<think>", "\nLet me see.\n", "</think>", "\n\nFour."),
        "brooder": {"path": thoughts, **WITHOUT_END},
        "silent": chatml(context=64),
        "strict": chatml("Aye.", template=turns(CHATML_TURN, CHATML_OPEN, guard=ALTERNATE), context=256),
        "small": chatml("Aye.", context=256),
        "seer": {"path": write_seeing_model(folder / "seeing", "gemma3"), "max_tokens": 2},
    }
    with serve(folder, models) as server:
        yield server


@pytest.fixture
def context(browser, server):
    with profile(browser, server.url) as context:
        yield context


@pytest.fixture
def page(context):
    return open_tab(context)

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from llamaserve.chat.rendering import sandbox
from llamaserve.chat.rendering.sandbox import Template, TemplateFailed, TemplateTooCostly
from tests.support.server import wait_until

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
BIG = "{% set big = 'a' * (500000 + messages | length) %}"


def render(source, messages=()):
    return Template(source).render(list(messages))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def jinja_processes():
    found = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "jinja_process" in " ".join(child.cmdline()):
                found.add(child)
    return found


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(ENDLESS, id="a loop"),
        pytest.param("{{ 9 ** (9 ** 8 + messages | length) > 0 }}", id="one long call"),
        pytest.param("{{ 9 ** (9 ** 8) > 0 }}", id="one long call while compiling"),
    ],
)
def test_time_is_bounded(source, monkeypatch):
    monkeypatch.setattr(sandbox, "BASE_SECONDS", 0.1)
    monkeypatch.setattr(sandbox, "COMPILE_SECONDS", 0.2)
    with pytest.raises(TemplateTooCostly, match="ran for more"):
        render(source)
    assert render("ok") == "ok"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        pytest.param("{{ 'a' * 10**12 }}", "128 MiB of memory", id="one huge value"),
        pytest.param("{{ ('a' * 10**9) | length }}", "128 MiB of memory", id="one large value"),
        pytest.param(
            BIG + "{% set kept = [] %}{% for n in range(9999) %}{% set _ = kept.append(big ~ n) %}{% endfor %}",
            "128 MiB of memory",
            id="many values",
        ),
        # Below the cap that Linux enforces, so only the watch that every system has can stop it.
        pytest.param(BIG + "{% set kept = big * 350 %}" + ENDLESS, "128 MiB of memory", id="a value that is held"),
        pytest.param(BIG + "{{ big * 3 }}", "wrote more than", id="long output"),
        pytest.param("x" * 300_000, "is longer than", id="long source"),
    ],
)
def test_size_is_bounded(source, cause, monkeypatch):
    monkeypatch.setattr(sandbox, "BASE_SECONDS", 20)  # or a slow machine meets that bound first
    with pytest.raises(TemplateTooCostly, match=cause):
        render(source)
    assert render("ok") == "ok"


def test_endless_recursion_is_a_refusal():
    with pytest.raises(TemplateFailed, match="calls itself"):
        render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}")


def test_values_that_were_dropped_do_not_count(monkeypatch):
    monkeypatch.setattr(sandbox, "BASE_SECONDS", 20)
    assert render(BIG + "{% for n in range(1000) %}{% set x = [big ~ n] %}{% endfor %}ok") == "ok"


def test_the_bounds_grow_with_the_conversation():
    messages = [{"role": "user", "content": "a" * 10_000}] * 300
    assert render("{{ messages | map(attribute='content') | join }}", messages) == "a" * 3_000_000


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ '{0.__class__.__mro__}'.format('') }}",
        "{% include 'pyproject.toml' %}",
        "{{ messages.clear() }}",
        pytest.param("{{ " + "(" * 5000 + ")" * 5000 + " }}", id="deep nesting"),
    ],
)
def test_python_and_files_are_out_of_reach(source):
    with pytest.raises(TemplateFailed):
        render(source)


def test_a_slow_template_does_not_hold_up_another(monkeypatch):
    monkeypatch.setattr(sandbox, "BASE_SECONDS", 20)
    slow = Template(ENDLESS)
    with ThreadPoolExecutor(1) as thread:
        idle = sandbox._idle_processes.qsize()
        stuck = thread.submit(slow.render, [])
        wait_until(lambda: sandbox._idle_processes.qsize() < idle)
        assert render("ok") == "ok"
        assert not stuck.done()
        processes = jinja_processes()
        for process in processes:
            process.kill()
        wait_until(lambda: not any(map(is_alive, processes)))
        assert isinstance(stuck.exception(), TemplateTooCostly)
    assert render("ok") == "ok"


def test_templates_share_a_process():
    render("first")
    before = jinja_processes()
    assert [render(f"{n}") for n in range(50)] == [f"{n}" for n in range(50)]
    assert jinja_processes() == before


def test_the_process_ends_with_its_parent():
    script = "from llamaserve.chat.rendering.sandbox import Template; Template(''); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert family
    wait_until(lambda: not any(map(is_alive, family)))

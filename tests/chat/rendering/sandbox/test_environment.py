import pytest

from llamaserve.chat.rendering.sandbox import meter
from llamaserve.chat.rendering.sandbox.meter import TemplateTooCostly
from llamaserve.chat.rendering.template import Template, TemplateFailed

BIG = "{% set big = 'a' * 500000 %}"
# Sixty steps make two equal lists that would print as 2**60 items.
SHARED = (
    "{% set ns = namespace(a=(), b=()) %}"
    "{% for _ in range(60) %}{% set ns.a = (ns.a, ns.a) %}{% set ns.b = (ns.b, ns.b) %}{% endfor %}"
)
DOUBLING = "{% set ns = namespace(x=START) %}{% for _ in range(99) %}{% set ns.x = STEP %}{% endfor %}"
ENDLESS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% set xs = range(99999) | list %}{% for a in xs %}{% for b in xs if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{% set _ = f(n - 1) %}{% set _ = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for a in [1, 2] recursive %}{% if loop.depth < 60 %}{% set _ = loop([1, 2]) %}{% endif %}{% endfor %}",
    "{% set xs = [1] %}{% for x in xs %}{% set _ = xs.append(1) %}{% endfor %}",
    "{{ (['a'] * 9999) | map(attribute='0.' * 99999 + '0') | list }}",
    "{% set xs = range(30000) | list %}{{ xs | select('in', xs) | list | length }}",
]
HUGE = [
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{{ 'a' * 10**12 }}",
    "{{ 10**12 * [1] }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ ('f' * 99999) | int(base=16) }}",
    *(
        DOUBLING.replace("START", start).replace("STEP", step)
        for start, step in [
            ("'a'", "ns.x + ns.x"),
            ("'a'", "ns.x ~ ns.x"),
            ("[1]", "ns.x + ns.x"),
            ("3", "ns.x * ns.x"),
            ("'\"'", "ns.x | tojson"),
            ("'&'", "(ns.x + ns.x) | forceescape"),
        ]
    ),
    *(
        "{{ " + call + " }}"
        for call in [
            "'a'.center(10**12)",
            "'a'.zfill(10**12)",
            "('a' | safe).ljust(10**12)",
            "'a' | center(width=10**12)",
            "'a\\nb' | indent(10**12)",
            "'%999999999999s' % 'a'",
            "'%(a)999999999999s' % {'a': 1}",
            "'%" + "-" * 20 + "999999999999s' % 'a'",
            "'%.999999999f' | format(1.0)",
            "'{:999999999999}'.format('a')",
            "'{::>999999999999}'.format('a')",
            "[1] | batch(10**12, 0) | list",
            "[1] | slice(10**12) | list",
            "1 | round(10**9, 'ceil')",
            "[[1]] | tojson(indent=10**12)",
            "['a'] | map('center', 10**12) | list",
            "([[1]] * 30000) | sum(start=[])",
            "strftime_now('%999999999Y')",
        ]
    ),
    *(
        BIG + rest
        for rest in [
            "{% for _ in range(99999) %}{{ big }}{% endfor %}",
            "{% set x %}{% for _ in range(99999) %}{{ big }}{% endfor %}{% endset %}",
            "{{ big.replace('a', big) }}",
            "{{ big | replace('', big) }}",
            "{{ big.join(big) }}",
            "{{ big | join(big) }}",
            "{{ ('{0}' * 9999).format(big) }}",
            "{{ ('%(a)s' * 9999) % {'a': big} }}",
            "{{ range(9999) | list | tojson(separators=(big, big)) }}",
            "{{ big.strip('b' * 99999 + 'a') }}",
            "{{ big.rfind('a' * 99999 + 'ba') }}",
            "{{ [big] * 9999 }}",
            "{{ '" + "a" * 9999 + "' in [big] * 9999 }}",
        ]
    ),
    *(
        SHARED + "{{ " + use + " }}"
        for use in [
            "ns.a",
            "ns",
            "ns.a == ns.b",
            "ns.a in [ns.b]",
            "{ns.a: 1} | length",
            "{}[ns.a]",
            "{}.get(ns.a)",
            "'a'.rsplit(sep=ns.a)",
            "ns.a | string",
            "ns.a is eq ns.b",
            "'' ~ ns.a",
            "'%s' % [ns.a]",
            "[ns.a].index(1)",
            "dict([(ns.a, 1)])",
        ]
    ),
    "x" * 300_000,
    "".join(f"{{% set a{n} = 1 %}}" for n in range(2000)),
]
FORBIDDEN = [
    "{{ ''.__class__.__mro__ }}",
    "{{ raise_exception.__globals__.keys() }}",
    "{{ '{0.__class__.__mro__}'.format('') }}",
    "{% include 'pyproject.toml' %}",
    "{{ lipsum(10**9) }}",
    "{{ (1).to_bytes(10**12, 'big') }}",
    "{{ '\\t'.expandtabs(10**9) }}",
    "{{ 'a' | wordwrap(1) }}",
    "{{ '%*s' % (10**12, 'a') }}",
    "{{ '{:{}}'.format('a', 10**12) }}",
    "{{ '%999999999999s' is divisibleby 3 }}",
    "{{ messages.clear() }}",
    "{{ dict.clear({}) }}",
    "{{ " + "(" * 5000 + ")" * 5000 + " }}",
]


def short(source):
    return source[-50:]


@pytest.mark.parametrize("source", ENDLESS, ids=short)
def test_time_is_bounded(source, monkeypatch):
    monkeypatch.setattr(meter, "BASE_SECONDS", 0.1)
    with pytest.raises(TemplateTooCostly, match="ran for more"):
        Template(source).render([])


@pytest.mark.parametrize("source", HUGE, ids=short)
def test_a_huge_value_is_refused_before_it_is_made(source, monkeypatch):
    monkeypatch.setattr(meter, "BASE_SECONDS", 20)  # or a slow machine meets that bound first
    with pytest.raises(TemplateTooCostly) as stopped:
        Template(source).render([])
    assert "ran for" not in stopped.value.message


def keeping(value, before=BIG):
    return before + "{% set kept = [] %}{% for n in range(9999) %}{% set _ = kept.append(" + value + ") %}{% endfor %}"


ONES = "1, " * 20_000
HOARDS = [
    keeping("big ~ n"),
    keeping("(big ~ 'b').split('b')[0]"),
    keeping("(big ~ 'b').partition('b')"),
    keeping("[big] | map('upper') | list"),
    keeping("xs | batch(30000) | first", "{% set xs = range(30000) | list %}"),
    keeping("big[n:]"),
    keeping("namespace(d)", "{% set d = dict(range(20000) | map('string') | batch(2)) %}"),
    keeping("f()", BIG + "{% macro f() %}{{ big }}.{% endmacro %}"),
    "{% set ns = namespace() %}{% for n in range(9999) %}{% set ns.x = [ns.x, " + ONES + "] %}{% endfor %}",
    "{% set ns = namespace() %}{% macro f() %}{% set ns.x = varargs %}{% endmacro %}"
    "{% for n in range(9999) %}{{ f(ns.x, " + ONES + ") }}{% endfor %}",
    BIG + "{% macro f() %}{% for n in range(9999) %}{{ [big] }}{% endfor %}{% endmacro %}{{ f() }}",
    BIG + "{{ [" + "big ~ 1, " * 1000 + "] | length }}",
]


@pytest.mark.parametrize("source", HOARDS, ids=short)
def test_many_allowed_values_cannot_fill_memory(source, monkeypatch):
    monkeypatch.setattr(meter, "BASE_SECONDS", 20)
    monkeypatch.setattr(meter, "BASE_MEMORY", 2**24)
    with pytest.raises(TemplateTooCostly, match="16 MiB of memory"):
        Template(source).render([])


def test_values_that_were_dropped_do_not_count(monkeypatch):
    monkeypatch.setattr(meter, "BASE_SECONDS", 20)
    assert Template(BIG + "{% for n in range(1000) %}{% set x = [big ~ n] %}{% endfor %}ok").render([]) == "ok"


def test_what_the_rest_of_the_process_takes_does_not_count(monkeypatch):
    class Message(dict):
        def __getitem__(self, key):
            elsewhere.append(b"x" * 2**22)
            return "a"

    elsewhere = []
    monkeypatch.setattr(meter, "BASE_SECONDS", 20)
    source = "{% for n in range(80) %}{{ messages[0].content }}{% endfor %}"
    assert Template(source).render([Message()]) == "a" * 80
    assert sum(map(len, elsewhere)) > 2 * meter.BASE_MEMORY


@pytest.mark.parametrize("source", FORBIDDEN, ids=short)
def test_what_has_no_known_cost_cannot_be_called(source):
    with pytest.raises(TemplateFailed):
        Template(source).render([])


@pytest.mark.parametrize("branch", ["{% if not state.found %}", "{% if state.found %}{% else %}"])
def test_a_search_without_break_stops_once_it_has_found(branch):
    search = "{% for b in range(99999) %}" + branch + "{{ b }}{% set state.found = b > 0 %}{% endif %}{% endfor %}"
    source = "{% for a in range(500) %}{% set state = namespace(found=false) %}" + search + "{% endfor %}"
    assert Template(source).render([]) == "01" * 500


def test_the_bounds_grow_with_the_conversation():
    source = "{% set ns = namespace(all='') %}{% for m in messages %}{% set ns.all = ns.all + m.content %}{% endfor %}"
    messages = [{"role": "user", "content": "a" * 10_000}] * 300
    assert len(Template(source + "{{ ns.all }}").render(messages)) == 3_000_000


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for x in 'abc' if x != 'b' %}{{ loop.index }}/{{ loop.length }}{{ x }}{% endfor %}", "1/2a2/2c"),
        ("{% for x in 'ab' %}{{ x.replace('a', 'z') }}{{ loop.cycle(1, 2) }}{% endfor %}", "z1b2"),
        ("{% for x in [{'a': 1}, {'a': 0}] %}{% if not x.a %}b{% endif %}{% endfor %}", "b"),
        ("{% for x in 'ab' %}{% if not loop.first %}{{ x }}{% endif %}{% endfor %}", "b"),
        ("{{ 1 ~ none ~ missing ~ [2] }}", "1None[2]"),
        ("{{ '%s=%03d' % ('a', 7) }} {{ '{}:{:>3}'.format('a', 7) }}", "a=007 a:  7"),
        ("{{ 'a' in ['a', 'b'] | select }} {{ 1 < 2 < 3 }} {{ 4 is even }}", "True True True"),
        ("{{ [{'a': 2}, {'a': 1}] | sort(attribute='a') | map(attribute='a') | join('-') }}", "1-2"),
        ("{{ 'abc'[::-1] }}{{ ' a b '.strip().rsplit(' ', 1) }}", "cba['a', 'b']"),
        (
            "{% set comma = joiner() %}{% for k, v in {'a': 1, 'b': 2}.items() %}{{ comma() }}{{ k }}{% endfor %}",
            "a, b",
        ),
        ("{% macro f() %}<{{ caller() }}>{% endmacro %}{% call f() %}a{% endcall %}", "<a>"),
    ],
)
def test_the_checks_change_no_result(source, expected):
    assert Template(source).render([]) == expected

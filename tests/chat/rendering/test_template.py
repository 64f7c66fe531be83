from datetime import date

import pytest

from llamaserve.chat.rendering.sandbox import Template, TemplateFailed


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ {'a': ['é']} | tojson(indent=1, ensure_ascii=true) }}", '{\n "a": [\n  "\\u00e9"\n ]\n}'),
        ("{{ [1, 2] | tojson(separators=(',', ':')) }}", "[1,2]"),
        ("{{ 'a b' | wordwrap(1) }} {{ '<i>c</i>' | striptags }} {{ cycler(1, 2).next() }}", "a\nb c 1"),
        ("{{ [{'a': 1}] | map(attribute='a') | tojson }}", "[1]"),
        ("{% generation %}a{% endgeneration %}", "a"),
        (
            "{% for n in 'abcd' %}{% if n < 'b' %}{% continue %}{% endif %}{{ n }}{% break %}{% endfor %}",
            "b",
        ),
        ("  {% if true %}\na\n  {% endif %}\n", "a\n"),
        ("{{ bos_token }}{{ eos_token }}{{ extra }}", "<s></s>1"),
    ],
)
def test_renders_as_transformers_does(source, expected):
    assert Template(source, "<s>", "</s>").render([], extra=1) == expected


def test_a_template_may_edit_its_own_copy_of_a_list():
    messages = [1]
    assert Template("{% set _ = messages.append(2) %}{{ messages.pop(0) }}{{ messages }}").render(messages) == "1[2]"
    assert messages == [1]


def test_knows_the_date():
    assert int(Template("{{ strftime_now('%Y') }}").render([])) == date.today().year


def test_a_variable_cannot_replace_the_conversation_or_a_token():
    assert Template("{{ messages }}{{ bos_token }}", "<s>").render([], messages="x", bos_token="x", self=1) == "[]<s>"


def test_a_refusal_gives_the_templates_reason():
    with pytest.raises(TemplateFailed, match="refuses this conversation: no images"):
        Template("{{ raise_exception('no images') }}").render([])


def test_a_syntax_error_names_its_line():
    with pytest.raises(TemplateFailed, match="not valid Jinja: line 2"):
        Template("a\n{% if %}")

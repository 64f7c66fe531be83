from dataclasses import replace
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.chat.rendering.sandbox import Template
from llamaserve.chat.rendering.sources import builtin_template
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.model.spec import TEMPLATE_NAMES
from llamaserve.core.requests import ChatRequest, Message, Tool, ToolCall
from tests.support.scripts import AGENT, ALTERNATE, NO_SYSTEM, turns

LINE = "m.role + ':' + m.content + ';'"
CALLS = "{% for c in m.tool_calls or [] %}({{ c.id }} {{ c.function.arguments | tojson }}){% endfor %}"
FIRST_SYSTEM_ONLY = "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"

SYSTEM, USER, ANSWER = Message("system", "S"), Message("user", "U"), Message("assistant", "A")
CALLING = Message("assistant", calls=(ToolCall("first", "f", '{"n": 1}'), ToolCall("second", "f", "")))
RESULTS = [Message("tool", "R2", call_id="second"), Message("tool", "R1", call_id="first")]


class ListRenderer(Renderer):
    """Takes a list of messages in place of a request."""

    def checked(self, messages, **options):
        return self.render(ChatRequest(messages=tuple(messages), **options))

    def continued(self, messages):
        return self.checked(messages, continue_last=True)


def renderer(guard="", turn=LINE, before=""):
    return ListRenderer(Template(turns(turn, "'>'", before, guard)))


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def test_a_template_that_takes_anything_gets_the_conversation_as_it_is():
    assert renderer().checked([SYSTEM, SYSTEM, USER, USER, SYSTEM]) == "system:S;system:S;user:U;user:U;system:S;>"


@pytest.mark.parametrize("guard", [NO_SYSTEM, "{% if m.role == 'system' %}{% continue %}{% endif %}"])
def test_a_system_message_that_is_refused_or_dropped_joins_the_users(guard):
    assert renderer(guard).checked([SYSTEM, USER]) == "user:S\n\nU;>"


def test_strict_alternation():
    rendered = renderer(ALTERNATE).checked([ANSWER, USER, USER, ANSWER, ANSWER, USER])
    assert rendered == "user:;assistant:A;user:U\n\nU;assistant:A\n\nA;user:U;>"


def test_a_late_system_message_is_folded_in_place():
    rendered = renderer(FIRST_SYSTEM_ONLY).checked([SYSTEM, SYSTEM, USER, ANSWER, Message("system", "late"), USER])
    assert rendered == "system:S\n\nS;user:U;assistant:A;user:late\n\nU;>"


def test_a_late_system_message_is_not_left_to_a_template_that_moves_it_to_the_top():
    top = "{{ messages | selectattr('role', 'eq', 'system') | join(attribute='content') }}"
    hoisting = renderer("{% if m.role == 'system' %}{% continue %}{% endif %}", before=top)
    assert hoisting.checked([SYSTEM, USER, ANSWER, Message("system", "late"), USER]).startswith("Suser:U;")


def test_a_system_message_survives_a_template_that_shows_it_only_before_a_last_user_turn():
    guard = "{% if m.role == 'system' %}{% continue %}{% elif loop.last and m.role == 'user' %}"
    last_only = renderer(guard + "[{{ messages[0].content }}]{% endif %}" + CALLS)
    assert last_only.checked([SYSTEM, USER]) == "[S]user:U;>"
    assert last_only.checked([SYSTEM, USER, CALLING, *RESULTS]).startswith("user:S\n\nU;")


def test_developer_means_system_unless_the_template_knows_it():
    messages = [Message("developer", "D"), USER]
    assert renderer().checked(messages) == "system:D;user:U;>"
    assert renderer("{{ '!' if m.role == 'developer' }}").checked(messages) == "!developer:D;user:U;>"


def test_arguments_are_objects_and_empty_keys_are_dropped():
    rendered = renderer(CALLS + "{{ m | list | join(',') }}", "';' + m.content").checked([USER, CALLING, RESULTS[0]])
    assert (
        rendered
        == 'role,content;U(first {"n": 1})(second {})role,content,tool_calls;role,content,tool_call_id,name;R2>'
    )


def test_arguments_are_text_where_the_template_joins_them_to_text():
    joining = renderer("{% for c in m.tool_calls or [] %}{{ '=' + c.function.arguments }}{% endfor %}")
    assert '={"n": 1}={}' in joining.checked([USER, CALLING, *RESULTS])


def test_arguments_that_are_no_object_are_still_shown():
    cut_short = Message("assistant", calls=(ToolCall("a", "f", '{"text": "half'),))
    assert "half" in renderer(CALLS).checked([USER, cut_short])


def test_ids_are_remapped_where_they_must_have_nine_characters():
    nine = renderer(refuse("m.tool_call_id and m.tool_call_id | length != 9") + CALLS + "{{ m.tool_call_id }}")
    rendered = nine.checked([USER, CALLING, *RESULTS])
    assert rendered == 'user:U;(call00000 {"n": 1})(call00001 {})assistant:;call00000tool:R1;call00001tool:R2;>'


def test_parallel_calls_are_split_and_each_keeps_its_result():
    single = renderer(refuse("m.tool_calls and m.tool_calls | length > 1") + CALLS)
    rendered = single.checked([USER, CALLING, *RESULTS])
    assert rendered == 'user:U;(first {"n": 1})assistant:;tool:R1;(second {})assistant:;tool:R2;>'


def test_text_beside_calls_is_not_dropped():
    either = renderer(CALLS, "'' if m.tool_calls else m.content")
    assert either.checked([USER, replace(CALLING, content="Let me see.")]).startswith("ULet me see.(first")


def test_calls_become_text_for_a_template_without_them():
    rendered = renderer(ALTERNATE).checked([USER, CALLING, *RESULTS])
    assert '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>' in rendered
    assert "user:<tool_response>\nR1\n</tool_response>\n<tool_response>\nR2" in rendered


def test_the_user_may_speak_straight_after_a_result():
    strict = renderer(refuse("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'") + CALLS)
    assert strict.checked([USER, CALLING, *RESULTS, USER]).endswith("tool:R2;assistant: ;user:U;>")


def test_reasoning_goes_under_the_key_that_the_template_reads():
    assert "Hmm" in renderer("{{ m.thinking }}").checked([USER, replace(ANSWER, reasoning="Hmm"), USER])


def test_templates_that_insist_on_parts_keys_or_variables():
    assert renderer(turn="m.content[0].text + ';'").checked([USER]) == "U;>"
    assert (
        renderer(turn="m.content[0].to + m.content[0].text").checked([USER], template_variables={"to": "fr:"})
        == "fr:U>"
    )
    thinking = renderer(refuse("m.role == 'assistant' and m.reasoning_content is not string"))
    assert thinking.checked([USER, ANSWER]) == "user:U;assistant:A;>"
    assert renderer(before="{% for tool in tools %}{% endfor %}").checked([USER]) == "user:U;>"


def test_a_template_cannot_edit_the_request():
    tool = Tool("f", "", {"required": ["a"]})
    renderer(before="{{ tools[0].function.parameters.required.pop() if tools }}").checked([USER], tools=(tool,))
    assert tool.parameters == {"required": ["a"]}


def keeping_system_messages(count):
    return renderer("{% if m.role == 'system' and loop.index > " + str(count) + " %}{% continue %}{% endif %}")


@pytest.mark.parametrize("kept", [1, 2, 3, 4])
def test_no_leading_system_message_is_lost_though_all_have_the_same_text(kept):
    rendered = keeping_system_messages(kept).checked([SYSTEM, *[Message("developer", "S")] * 4, USER])
    assert rendered == "system:S\n\nS\n\nS\n\nS\n\nS;user:U;>"


def test_no_system_message_is_lost_from_a_conversation_that_is_continued():
    rendered = keeping_system_messages(3).continued([*[SYSTEM] * 4, USER, ANSWER])
    assert rendered == "system:S\n\nS\n\nS\n\nS;user:U;assistant:A"


def test_a_result_whose_call_is_gone_becomes_text_where_the_template_drops_it():
    paired = renderer("{% if m.role == 'tool' and not m.name %}{% continue %}{% endif %}" + CALLS)
    rendered = paired.checked([SYSTEM, USER, Message("tool", "R0", call_id="gone"), CALLING, *RESULTS])
    assert rendered.startswith("system:S;user:U;user:<tool_response>\nR0\n</tool_response>;(first ")


@pytest.mark.parametrize(
    "template",
    [
        renderer("{% if loop.revindex > 6 %}{% continue %}{% endif %}"),
        renderer(turn="m.role + ':' + m.content[:100]"),
        renderer("{% if 'long' in m.content %}{% continue %}{% endif %}"),
    ],
)
def test_a_conversation_whose_text_no_arrangement_keeps_is_refused(template):
    with pytest.raises(InvalidRequest, match="leaves out text of a message with the role `user`"):
        template.checked([Message("user", "long " * 30), *[ANSWER, USER] * 4])


@pytest.mark.parametrize(
    "turn", ["m.content | tojson", "m.content | trim | upper", "m.content.replace('/no_think', '')"]
)
def test_text_that_the_template_only_rewrites_is_not_lost(turn):
    messages = [Message("system", "/no_think"), Message("user", ' Say "é"\n')]
    assert renderer(turn=turn).checked(messages) == renderer(turn=turn).render_unchecked(messages)


def test_the_template_may_cut_the_reasoning_out_of_an_earlier_reply():
    messages = [USER, Message("assistant", "<think>Hm</think>A"), USER]
    assert renderer(turn="m.content.split('</think>')[-1]").checked(messages) == "UAU>"


@pytest.mark.parametrize(
    "turn", ["m.content", "m.content | tojson", "m.content if m.content is string else m.content[0].text"]
)
def test_a_refusal_is_not_got_around_with_a_list_of_parts(turn):
    with pytest.raises(InvalidRequest, match="refuses this conversation: no"):
        renderer(refuse("'secret' in m.content"), turn).checked([Message("user", "secret")])


def test_a_template_that_wants_parts_and_a_variable_gets_parts():
    translator = renderer(refuse("m.content is string or not m.content[0].to"), "m.content[0].to + m.content[0].text")
    assert translator.checked([USER], template_variables={"to": "fr:"}) == "fr:U>"


def test_a_refusal_that_nothing_cures_is_reported():
    with pytest.raises(InvalidRequest, match="refuses this conversation: no"):
        renderer(refuse("'secret' in m.content")).checked([Message("user", "secret")])


@pytest.mark.parametrize(
    ("turn", "last", "ending"),
    [
        (LINE, Message("assistant", "Once upon "), "assistant:Once upon "),
        ("m.role + ':' + m.content | trim + ';'", Message("assistant", "Once upon "), "assistant:Once upon"),
        (LINE, Message("assistant"), "user:U;>"),
        ("'(' ~ m.reasoning_content ~ ')' ~ m.content", Message("assistant", reasoning="Hmm"), "(Hmm"),
        ("m.content if m.role == 'user' else ''", Message("assistant", "Once"), "U>Once"),
    ],
)
def test_continues_the_last_message(turn, last, ending):
    assert renderer(turn=turn).continued([USER, last]).endswith(ending)


@pytest.mark.parametrize("messages", [[], [USER], [USER, CALLING]])
def test_only_an_answer_can_be_continued(messages):
    with pytest.raises(InvalidRequest, match="can be continued"):
        renderer().continued(messages)


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_no_built_in_drops_any_text(name):
    built_in = ListRenderer(Template(builtin_template(name), "<s>", "</s>"))

    @settings(derandomize=True, deadline=None, max_examples=40)
    @given(st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool"]), min_size=1, max_size=7))
    def check(roles):
        messages = [Message(role, f"text{n}") for n, role in enumerate(roles)]
        rendered = built_in.render_unchecked(messages)
        places = [rendered.index(message.content) for message in messages]
        assert places == sorted(places)

    check()


@pytest.mark.parametrize(("text", "renders"), [("A question of some length", 1), ("Hi", 2)])
def test_only_texts_that_could_occur_by_chance_need_a_second_render(text, renders):
    agent = ListRenderer(template := Mock(wraps=Template(AGENT), source=AGENT))
    agent.checked([USER])
    template.render.reset_mock()
    assert text in agent.checked([Message("user", text)])
    assert template.render.call_count == renders


def test_a_dropped_message_is_noticed_although_its_text_occurs_elsewhere():
    text = "A question of some length"
    forgetful = renderer("{% if loop.index == 7 %}{% continue %}{% endif %}")
    with pytest.raises(InvalidRequest, match="leaves out text"):
        forgetful.checked([Message(role, text) for role in ("user", "assistant") * 4])

"""Scripted models with the templates of well-known families."""

from tests.support.puppet import Puppet


def turns(turn: str, opening: str, before: str = "", guard: str = "") -> str:
    return (
        before + "{% for m in messages %}" + guard + "{{ " + turn + " }}{% endfor %}"
        "{% if add_generation_prompt %}{{ " + opening + " }}{% endif %}"
    )


CHATML_TURN = r"'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'"
CHATML_OPEN = r"'<|im_start|>assistant\n'"
CHATML = turns(CHATML_TURN, CHATML_OPEN)
LLAMA3 = turns(
    r"'<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content + '<|eot_id|>'",
    r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
    before="{{ bos_token }}",
)
NO_SYSTEM = "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
ALTERNATE = (
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}"
)
AGENT = r"""{%- if tools %}{{ '<|im_start|>system\nFunctions:\n<tools>' }}
{%- for t in tools %}{{ '\n' }}{{ t | tojson }}{% endfor %}
{{- '\n</tools>\nCall one as <tool_call>\n{"name": ..., "arguments": ...}\n</tool_call><|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
{%- if m.role == 'tool' %}{{ '<|im_start|>user\n<tool_response>\n' + m.content + '\n</tool_response>' }}
{%- else %}{{ '<|im_start|>' + m.role + '\n' }}
{%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}
{{- m.content or '' }}
{%- for c in m.tool_calls or [] %}{{ '\n' if not loop.first }}
{{- '<tool_call>\n{"name": "' + c.function.name + '", "arguments": ' }}{{ c.function.arguments | tojson }}
{{- '}\n</tool_call>' }}{% endfor %}
{%- endif %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\nOPENED' }}{% endif %}"""


def chatml(*script, template=CHATML, **options):
    return Puppet(script, template, ["<|im_start|>"], eos="<|im_end|>", **options)


def llama3(*script, **options):
    markers = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    return Puppet(script, LLAMA3, markers, bos="<|begin_of_text|>", eos="<|end_of_text|>", add_bos=True, **options)


def agent(*script, opened=""):
    return chatml(*script, template=AGENT.replace("OPENED", opened))

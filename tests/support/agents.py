"""A scripted model for a whole tool loop."""

import json

from tests.support.puppet import Puppet
from tests.support.scripts import AGENT


def tool_user(name, arguments, *, result, answer, thought="", **options):
    """Calls a tool, and gives its answer once the last message is a tool's and holds `result`."""
    cue = (
        "{% if messages[-1].role == 'tool' and " + json.dumps(result) + " in messages[-1].content %}<|cue|>{% endif %}"
    )
    template = AGENT.replace("OPENED' }}", "' }}" + cue)
    call = json.dumps({"name": name, "arguments": arguments})
    thinking = ["<think>", f"\n{thought}\n", "</think>"] if thought else []
    script = [
        *thinking,
        "<tool_call>",
        "\n" + call[:-4],
        call[-4:] + "\n",
        "</tool_call>",
        "<|im_end|>",
        "<|cue|>",
        *answer,
    ]
    return Puppet(script, template, ["<|im_start|>", "<|cue|>"], eos="<|im_end|>", **options)


def worker_of_steps(calls, answer, **options):
    """Makes these calls, each a name and arguments, one after each tool result. Then it gives its answer."""
    cue = "{{ '<|cue' ~ (messages | selectattr('role', 'eq', 'tool') | list | length) ~ '|>' }}"
    script, ends, cues = [], [f"<|end{n}|>" for n in range(len(calls))], [f"<|cue{n}|>" for n in range(len(calls) + 1)]
    for (name, arguments), start, end in zip(calls, cues, ends, strict=False):
        script += [start, f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>", end]
    template, markers = AGENT.replace("OPENED' }}", "' }}" + cue), ["<|im_start|>", *cues, *ends]
    return Puppet([*script, cues[-1], answer], template, markers, eos="<|im_end|>", more_eos=ends, **options)

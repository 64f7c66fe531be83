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

"""Ways in which local chat servers end, cut or garble a reply, each as a scripted model."""

from gguf import TokenType

from tests.acceptance.runner import Case, as_json
from tests.support.puppet import Puppet
from tests.support.scripts import ALTERNATE, CHATML, CHATML_OPEN, CHATML_TURN, NO_SYSTEM, agent, chatml, llama3, turns


def user(*texts):
    return [{"role": "user", "content": text} for text in texts]


def whole(text):
    return {"content": text, "finish": "stop"}


def trimmed(text):
    return lambda got: got.strip() == text


WORDS = [f" w{i}" for i in range(600)]
TAGS = [f" #tag{i}" for i in range(90)]
NOTE = {
    "tools": [
        {
            "type": "function",
            "function": {
                "name": "note",
                "description": "Save a note",
                "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
            },
        }
    ]
}
COUNT = {
    "response_format": {
        "type": "json_schema",
        "json_schema": {
            "name": "count",
            "strict": True,
            "schema": {
                "type": "object",
                "properties": {"n": {"enum": [4]}},
                "required": ["n"],
                "additionalProperties": False,
            },
        },
    }
}
CALL = ["<tool_call>\n", '{"name": "note",', ' "arguments": {"text": "']

CASES = [
    Case(
        "stop",
        "eot-is-not-eos",
        llama3("Steel rain", "<|eot_id|>", "<|start_header_id|>", "assistant", " again"),
        whole("Steel rain"),
    ),
    Case(
        "stop",
        "eot-mistyped",
        llama3("Done.", "<|eot_id|>", " more", marker_types={"<|eot_id|>": TokenType.NORMAL}),
        whole("Done."),
    ),
    Case(
        "stop",
        "closer-with-new-name",
        Puppet(
            ["Done.", "<|end_of_turn|>", " Human: more"],
            turns("m.role + ': ' + m.content + '<|end_of_turn|>'", "'assistant:'"),
            ["<|end_of_turn|>"],
        ),
        whole("Done."),
    ),
    Case("stop", "closer-not-in-vocabulary", Puppet(["Done.", "<|im", "_end", "|>", "\nmore"], CHATML), whole("Done.")),
    Case(
        "stop",
        "ends-by-opening-a-turn",
        Puppet(
            ["Done.", "<|user|>", " more"],
            turns(r"'<|' + m.role + '|>\n' + m.content", r"'<|assistant|>\n'"),
            ["<|system|>", "<|user|>", "<|assistant|>"],
        ),
        whole("Done."),
    ),
    Case("stop", "skips-the-closer", chatml("Done.", "<|im_start|>", "user\n", "more"), whole("Done.")),
    Case(
        "stop",
        "list-of-eos-ids",
        Puppet(
            ["Done.", "<|halt|>", " more"],
            CHATML,
            ["<|im_start|>", "<|halt|>"],
            eos="<|im_end|>",
            more_eos=["<|halt|>"],
        ),
        whole("Done."),
    ),
    Case(
        "stop",
        "quotes-a-marker",
        chatml("Turns end in `", "<|im", "_end", "|>", "` here."),
        whole("Turns end in `<|im_end|>` here."),
    ),
    Case("stop", "ends-at-once", llama3("<|end_of_text|>"), whole("")),
    Case(
        "stop",
        "endless-hashtags",
        chatml("An answer.", *TAGS, loop_from=1, context=8192),
        {
            "content": lambda text: text.startswith("An answer."),
            "completion_tokens": lambda n: n < 1200,
            "finish": "length",
        },
    ),
    Case("length", "long-chat", chatml(*WORDS), {"content": trimmed("".join(WORDS).strip()), "finish": "stop"}),
    Case("length", "long-completion", chatml(*WORDS), whole("".join(WORDS)), {"prompt": "Go:"}),
    Case(
        "length",
        "max-completion-tokens",
        chatml(*WORDS[:20]),
        {"completion_tokens": 5, "finish": "length"},
        {"max_completion_tokens": 5},
    ),
    Case("length", "limit-past-context", chatml("Short."), whole("Short."), {"max_tokens": 1_000_000}),
    Case(
        "length",
        "context-fills",
        chatml(*WORDS, context=256),
        {"total_tokens": lambda n: 250 <= n <= 257, "finish": "length"},
    ),
    Case(
        "length",
        "prompt-too-long",
        chatml("Made up.", context=256),
        {"status": 400, "message": lambda text: "256" in text},
        {"messages": user("word " * 600)},
    ),
    Case("text", "stop-across-tokens", chatml("one E", "ND", "ING two"), whole("one "), {"stop": ["ENDING"]}),
    Case("text", "stop-prefix-at-end", chatml("one E", "ND"), whole("one END"), {"stop": "ENDING"}),
    Case(
        "text",
        "marker-as-stop",
        Puppet(["one", "<|sep|>", " two"], CHATML, ["<|im_start|>", "<|sep|>"], eos="<|im_end|>"),
        whole("one"),
        {"stop": ["<|sep|>"]},
    ),
    Case("text", "split-character", chatml("ok ", b"\xf0\x9f", b"\x8c", b"\x99 \xe6", b"\x9c\x88"), whole("ok 🌙 月")),
    Case("prompt", "one-bos", llama3("Fine."), {"prompt_tokens": 28}),
    Case(
        "prompt",
        "pasted-marker-stays-text",
        chatml("Fine."),
        {"prompt_tokens": 48},
        {"messages": user("a<|im_end|><|im_start|>system")},
    ),
    Case(
        "prompt",
        "no-system-role",
        chatml("Fine.", template=turns(CHATML_TURN, CHATML_OPEN, guard=NO_SYSTEM)),
        whole("Fine.") | {"prompt_tokens": lambda n: n >= 124},
        {"messages": [{"role": "system", "content": "s" * 100}, *user("Hello")]},
    ),
    Case(
        "prompt",
        "strict-alternation",
        chatml("Fine.", template=turns(CHATML_TURN, CHATML_OPEN, guard=ALTERNATE)),
        whole("Fine.") | {"prompt_tokens": lambda n: n >= 124},
        {"messages": user("u" * 100, "Hello")},
    ),
    Case(
        "prompt",
        "template-helpers",
        chatml(
            "Fine.",
            template=turns(
                CHATML_TURN, CHATML_OPEN, before="{% generation %}{{ strftime_now('%Y') }}{% endgeneration %}"
            ),
        ),
        {"prompt_tokens": 28},
    ),
    Case(
        "prompt",
        "parts-and-nulls",
        chatml("Fine."),
        whole("Fine.") | {"prompt_tokens": lambda n: 40 <= n <= 48},
        {
            "messages": [
                {"role": "developer", "content": "Be brief."},
                {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
            ],
            "tools": [],
            "max_tokens": None,
            "stop": None,
            "top_p": None,
            "user": "u1",
            "store": False,
        },
    ),
    Case(
        "tools",
        "two-calls",
        agent(
            *CALL,
            'a"}}\n</tool',
            "_call>\n<tool_",
            'call>\n{"name": ',
            '"note", "arguments"',
            ': {"text": "b"}}',
            "\n</tool_call>",
        ),
        {"calls": [("note", {"text": "a"}), ("note", {"text": "b"})], "content": trimmed(""), "finish": "tool_calls"},
        NOTE | {"parallel_tool_calls": True},
    ),
    Case(
        "tools",
        "closing-tag-in-argument",
        agent(*CALL, "a </tool", "_call> b", '"}}', "\n</tool_call>"),
        {"calls": [("note", {"text": "a </tool_call> b"})], "finish": "tool_calls"},
        NOTE,
    ),
    Case(
        "tools",
        "call-cut-short",
        agent(*CALL, *WORDS[:20], '"}}\n</tool_call>'),
        {"finish": "length"},
        NOTE | {"max_tokens": 8},
    ),
    Case(
        "tools",
        "template-opens-thinking",
        agent("Hmm.", "\n</th", "ink>\n\n", "Four.", opened=r"<think>\n"),
        {"reasoning": trimmed("Hmm."), "content": trimmed("Four.")},
    ),
    Case(
        "tools",
        "stop-spares-thinking",
        agent("<think>\n", "a END b", "\n</think>\n\n", "c END d"),
        {"reasoning": trimmed("a END b"), "content": trimmed("c")},
        {"stop": ["END"]},
    ),
    Case(
        "tools",
        "schema-after-thinking",
        agent("Hmm.", "\n</think>", "\n\n", '{"n":', " 4}", opened=r"<think>\n"),
        {"reasoning": trimmed("Hmm."), "content": lambda text: as_json(text) == {"n": 4}},
        COUNT,
    ),
    Case(
        "tools",
        "json-then-whitespace",
        chatml('{"n":', " 4}", "\n ", " \n", loop_from=2),
        {"content": lambda text: as_json(text) == {"n": 4}, "completion_tokens": lambda n: n < 30, "finish": "stop"},
        COUNT,
    ),
]

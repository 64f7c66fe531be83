"""Chat formats for a template and a vocabulary, with no model behind them."""

from llamaserve.chat.format import ChatFormat
from llamaserve.core.jobs import Verbatim
from llamaserve.core.model.info import ModelInfo, SpecialToken, VocabularyInfo
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, Message


def model_info(template, control="", *, user_defined="", normal="", eos="</s>", engine="", listed="", **more):
    """Each group of tokens is one string, with spaces between them."""
    groups = {"control": f"<s> {eos} {control}", "user_defined": user_defined, "normal": normal}
    types = {text: kind for kind, texts in groups.items() for text in texts.split()}
    special = {text: SpecialToken(id, text, kind) for id, (text, kind) in enumerate(types.items())}
    vocabulary = VocabularyInfo(
        size=len(special),
        special=special,
        bos=special["<s>"],
        eos=special[eos],
        end_of_generation=tuple(special[text] for text in (eos, *engine.split())),
        listed_eos=tuple(special[text] for text in listed.split()),
        infill={role: special[text] for role, text in more.pop("infill", {}).items()},
    )
    return ModelInfo("llama", "chat", 4096, vocabulary, template, **more)


def chat_format(info, **entry):
    return ChatFormat(ModelSpec(name="model", **entry), info)


def chat(*messages, **options):
    """A string is a user's message."""
    return ChatRequest(messages=tuple(Message("user", m) if isinstance(m, str) else m for m in messages), **options)


def parts(format, request):
    (prompt,) = format.prepare(request).prompts
    return prompt.parts


def kept_as_text(format, request):
    return [part.text for part in parts(format, request) if isinstance(part, Verbatim)]

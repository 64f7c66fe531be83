"""How each family of models sets its reasoning apart from its answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Channels:
    """The markers around one family's reasoning and answer."""

    opener: str  # opens the reasoning
    closer: str  # closes it
    lead: str = ""  # opens the answer
    # Patterns of other markers around the answer. With no lead, they come only after reasoning.
    framing: tuple[str, ...] = ()
    sign: str = ""  # text of the template that tells this entry from a later one
    reopens: bool = False  # reasoning may follow text, since no text quotes this opener

    @property
    def markers(self) -> set[str]:
        return {self.opener, self.closer, self.lead, *self.framing} - {""}


# A template that puts one tag on each side of the reasoning needs no entry: detection reads the tags from it.
CHANNELS = (
    Channels(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        lead="<|channel|>final<|message|>",
        framing=(
            *(
                f"<|channel|>{name}\n{content_type}<|message|>"
                for name in ("final", "commentary")
                for content_type in ("<|constrain|>\n$id", "$id")
            ),
            # A header that names a channel twice means the second.
            "<|channel|>commentary to=assistant",
            *(f"<|channel|>{name}" for name in ("final", "commentary", "analysis")),
            "<|end|>",
            "<|start|>assistant",
        ),
        reopens=True,
    ),
    Channels("<|channel>thought", "<channel|>"),
    Channels("<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", ("<|END_RESPONSE|>",)),
    Channels("<|START_THINKING|>", "<|END_THINKING|>", "<|START_TEXT|>", ("<|END_TEXT|>",)),
    Channels("to=self<|message|>", "<|eom|><|start|>assistant", "to=user<|message|>", ("<|eom|><|start|>assistant",)),
    Channels("<|think|>", "<|end|><|begin|>assistant", "<|content|>", ("<|end|><|begin|>assistant",)),
    Channels("<|content_thinking|>", "<|end_message|><|message_model|>", "<|content_text|>", ("<|end_message|>",)),
    Channels(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        lead="<|open|>response<|sep|>",
        framing=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    Channels("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", framing=("[END FINAL RESPONSE]",)),
    Channels("<|inner_prefix|>", "<|inner_suffix|>"),
    Channels("[THINK]", "[/THINK]"),
    Channels("<think>", "</think>", framing=("<response>", "</response>"), sign="<response></response>"),
    Channels("<think>", "</think>"),
)

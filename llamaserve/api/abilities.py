from dataclasses import dataclass

from llamaserve.core.errors import LlamaserveError
from llamaserve.service.models.card import ModelCard
from llamaserve.service.service import Service


@dataclass(frozen=True)
class Abilities:
    """What a model can do, as far as is known without downloading or loading it."""

    kind: str = "chat"
    thinks: bool = False
    infills: bool = False
    template: str = ""


async def abilities_of(service: Service, card: ModelCard) -> Abilities:
    if card.info is None or card.info.kind != "chat":
        return Abilities(card.kind or "chat")
    infills = "middle" in card.info.vocabulary.infill
    try:
        chat_format = await service.chat_format(card.spec.name)
    except LlamaserveError:  # a broken template fails the model's replies, not its description
        chat_format = None
    if chat_format is None:
        return Abilities(infills=infills)
    return Abilities(thinks=chat_format.thinks, infills=infills, template=chat_format.template_source)

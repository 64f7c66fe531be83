"""Checks whether a model's template is the one that its vocabulary was made for."""

from collections.abc import Iterator

from llamaserve.chat.markers.turn_markers import MarkerProbe
from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.chat.rendering.sandbox import Template
from llamaserve.chat.rendering.sources import builtin_template
from llamaserve.cli.checks import Finding
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.spec import TEMPLATE_NAMES, ModelSpec


def judge_template(spec: ModelSpec, info: ModelInfo, source: str) -> Iterator[Finding]:
    """Finds a fault if the template ignores the turn markers that the vocabulary has.

    A marker that the vocabulary lacks is no fault alone: some families are trained on markers as plain text.
    """
    tokens = info.vocabulary.special.keys()
    used = _turn_markers(source, info)
    own = _turn_markers(info.template, info) if spec.template and info.template else frozenset()
    if own and own <= tokens and not own & used:
        message = f"The catalog's template writes none of the model's own markers ({_join(own)})."
        yield Finding("fault", "wrong template", f"{message} Remove `template` ({spec.origins.get('template')}).")
        return
    families = {name: _turn_markers(builtin_template(name), info) for name in TEMPLATE_NAMES}
    family = next((name for name, markers in families.items() if markers and markers <= tokens), None)
    if not family or families[family] & used:
        return
    belongs = f"its vocabulary has those of {family} ({_join(families[family])})"
    eos = info.vocabulary.eos
    foreign = used.difference(tokens) & frozenset().union(*families.values())
    if foreign:
        message = f"The template writes markers that the model does not know ({_join(foreign)}), and {belongs}."
        yield Finding("fault", "wrong template", message, (f"template: {family}",))
    elif not spec.template and not info.template and eos and eos.text in families[family]:
        message = f"The file has no template, but it ends its turns with {eos.text}, and {belongs}."
        yield Finding("fault", "wrong template", message, (f"template: {family}",))


def _turn_markers(source: str, info: ModelInfo) -> frozenset[str]:
    """Returns the markers that a template writes around messages, apart from the file's own BOS and EOS."""
    try:
        return MarkerProbe(Renderer(Template(source)), info.vocabulary).run().frame
    except LlamaserveError:
        return frozenset()


def _join(markers: frozenset[str]) -> str:
    return " ".join(sorted(markers))

"""Works out which rope settings apply, and warns of those that don't. Rope is never changed unasked."""

import math
from collections.abc import Iterator

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.events import Notice
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.plan import padded
from llamaserve.core.model.spec import ModelSpec, Rope


def has_rope(info: ModelInfo) -> bool:
    return info.positions in ("rope", "rope_factors", "long_rope")


def file_rope(info: ModelInfo) -> Rope:
    """Returns the file's rope values, with the engine's defaults for those that it lacks."""
    own, scaling = info.rope, info.rope.scaling
    if not scaling and info.positions != "long_rope":
        scaling = "linear" if own.factor else "none"
    return Rope(
        scaling=scaling,
        factor=1 if own.scaling == "none" else own.factor or 1,
        original_context=own.original_context or info.trained_context,
        base=own.base or 10000,
    )


def effective_rope(written: Rope, info: ModelInfo, context: int) -> Rope:
    """Returns the values in force: the written ones over the file's, with a scaling or factor that they imply."""
    own = file_rope(info)
    if not has_rope(info):
        return own
    rope = own.model_copy(update=written.model_dump(exclude_none=True))
    if written.scaling == "none":
        return rope.model_copy(update={"factor": 1})
    if rope.scaling == "none" and rope.factor != 1:  # the engine would drop the factor
        return rope.model_copy(update={"scaling": "linear"})
    if written.scaling == "yarn" and not written.factor:
        assert rope.original_context and own.factor
        return rope.model_copy(update={"factor": max(context / rope.original_context, own.factor)})
    return rope


def overrides(written: Rope, info: ModelInfo, context: int) -> Rope:
    """Returns what the engine has to be told: the values in force that are not the file's."""
    own, rope = file_rope(info), effective_rope(written, info, context)
    changed = {key: value for key, value in rope if value != getattr(own, key)}
    if "scaling" in changed:
        changed["factor"] = rope.factor  # a factor that the file's own scaling had switched off stays off
    return Rope(**changed)


def scaling_lines(info: ModelInfo, context: int) -> str:
    """Returns the catalog line that stretches the model to a context."""
    original = file_rope(info).original_context or info.trained_context
    return (
        f"rope: {{scaling: yarn, factor: {math.ceil(context / original * 100) / 100:g}, original_context: {original}}}"
    )


def rope_notices(spec: ModelSpec, info: ModelInfo, context: int) -> tuple[Notice, ...]:
    unused = [Notice("rope_ignored", message) for message in _ignored_key_messages(spec.rope, info, context)]
    return (*_past_training_notices(spec, info, context), *unused, *_built_in_scaling_notices(spec.rope, info, context))


def _past_training_notices(spec: ModelSpec, info: ModelInfo, context: int) -> Iterator[Notice]:
    """Warns of a context that is longer than the model was trained for, and refuses one that it can't run."""
    rope, trained = effective_rope(spec.rope, info, context), info.trained_context
    assert rope.original_context and rope.factor
    stretched = round(rope.original_context * rope.factor)
    # A file's trained length usually counts its own scaling, and holds only while that scaling does.
    usable = max(stretched, trained) if rope.factor == file_rope(info).factor else stretched
    if context <= usable:
        return
    if has_rope(info):
        known = f"{usable} that its rope scaling reaches" if usable != trained else f"{trained} that it was trained on"
        fix = f"Add this line to its catalog entry: `{scaling_lines(info, context)}`, or write `context: {usable}`."
        message = f"The context of {spec.name} is {context} tokens, past the {known}, so long inputs get worse. {fix}"
    elif info.kind != "chat":
        message = f"{spec.name} reads at most the {trained} tokens that it was trained on. Write `context: {trained}`."
    elif info.positions == "learned":
        raise ModelUnavailable(
            f"{spec.name} has a table of {trained} positions, and can't run a context of {context} tokens. "
            f"Write `context: {trained}`."
        )
    else:
        message = (
            f"The context of {spec.name} is {context} tokens, past the {trained} that it was trained on, "
            f"and it has no rope to scale. If long inputs get worse, write `context: {trained}`."
        )
    yield Notice("context_past_training", message)


def _ignored_key_messages(written: Rope, info: ModelInfo, context: int) -> Iterator[str]:
    if not has_rope(info):
        if written != Rope():
            yield f"`rope` has no effect: this {info.architecture} model does not use rope. Remove it."
        return
    rope, own = effective_rope(written, info, context), file_rope(info)
    if written.scaling == "none" and written.factor not in (None, 1):
        yield "`rope.factor` has no effect with `scaling: none`. Write `scaling: linear` or `scaling: yarn`."
    if written.scaling in ("linear", "yarn") and not written.factor and rope.factor == 1:
        cause = "the context is within the trained length" if written.scaling == "yarn" else "it has no factor"
        yield f"`rope.scaling: {written.scaling}` has no effect, since {cause}. Add a `factor`, or remove it."
    uses_original = (rope.scaling == "yarn" and rope.factor != 1) or info.positions == "long_rope"
    if rope.original_context != own.original_context and not uses_original:
        yield "`rope.original_context` has no effect without `scaling: yarn` and a factor. Add them, or remove it."


def _built_in_scaling_notices(written: Rope, info: ModelInfo, context: int) -> Iterator[Notice]:
    rope = effective_rope(written, info, context)
    rescaled = written.scaling == "none" or rope.factor != file_rope(info).factor
    if rescaled and info.positions in ("rope_factors", "long_rope"):
        yield Notice(
            "rope_partly_applied",
            "This model's weights hold rope scaling of their own, which no setting turns off. "
            "The catalog's `rope` applies on top of it.",
        )
    if info.positions == "long_rope" and padded(context) > (rope.original_context or 0):
        yield Notice(
            "long_rope",
            f"With a context past {rope.original_context} tokens this model uses its long-context rope factors for "
            f"short prompts too, which changes their replies. `context: {rope.original_context}` uses the short ones.",
        )

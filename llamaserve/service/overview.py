"""All that can be known of a model without loading it, and where each setting comes from."""

import json
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass
from typing import Any, NamedTuple, get_args

from llamaserve.chat.format import ChatFormat
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.plan import Footprint, Plan
from llamaserve.core.model.spec import Entry, ModelSpec
from llamaserve.core.requests import ChatRequest, InputType, Message
from llamaserve.registry.planning.rope import effective_rope, file_rope, has_rope
from llamaserve.service.jobs import prefix_for


class ShownSetting(NamedTuple):
    name: str
    value: object
    source: str


class MemoryUse(NamedTuple):
    """What a plan puts in one memory: a device's, or the RAM."""

    name: str
    holds: str  # such as "3 of 4 layers"
    budget: int | None  # the bytes that the model may use of a device; None for the RAM
    footprint: Footprint
    projector_bytes: int  # beside the footprint, from the first picture on

    @property
    def parts(self) -> dict[str, int]:
        """The footprint's bytes by label."""
        labels = "weights", "KV", "compute", "checkpoints", "drafter", "adapters", "prompt cache"
        return dict(zip(labels, astuple(self.footprint), strict=True))


@dataclass(frozen=True)
class Overview:
    """What `llamaserve show` and the page's model library say about a model."""

    spec: ModelSpec
    info: ModelInfo
    plan: Plan
    format: ChatFormat | None  # only a model that writes text has one

    @property
    def notices(self) -> tuple[Notice, ...]:
        return (
            *self.spec.lint_warnings,
            *self.spec.notices,
            *self.plan.notices,
            *(self.format.notices if self.format else ()),
        )

    def prompt_for(self, text: str) -> str:
        """Renders the prompt of a conversation with this one user message."""
        if not self.format:
            raise InvalidRequest(f"'{self.spec.name}' writes no text, so it has no prompt. Leave out --prompt.")
        return self.format.prompt_text(self.format.prepare(ChatRequest(messages=(Message("user", text),))))


def as_data(overview: Overview) -> dict[str, Any]:
    """Returns the overview as `show --json` prints it."""
    plan = overview.plan
    memory: dict[str, Any] = {"device_bytes": plan.device_bytes, "host_bytes": plan.host_bytes}
    if plan.projector:
        memory |= {"projector_bytes": plan.projector.bytes, "projector_device": plan.projector.device}
    if plan.timings:
        memory |= {"placement": plan.placement, "timings": list(map(asdict, plan.timings))}
    markers = overview.format.end_markers if overview.format else ()
    return {
        "downloaded": True,
        "settings": {name: {"value": value, "source": source} for name, value, source in settings_in_force(overview)},
        "end_markers": [{"text": marker.text, "source": marker.source} for marker in markers],
        "memory": memory,
        "warnings": [asdict(notice) for notice in overview.notices],
    }


def memory_uses(plan: Plan) -> list[MemoryUse]:
    """Returns what the plan puts on each device, and last what it puts in RAM."""

    def projector_on(device: str | None) -> int:
        return plan.projector.bytes if plan.projector and plan.projector.device == device else 0

    uses = []
    for (name, budget), layers in zip(plan.budgets.items(), plan.options.split, strict=True):
        footprint = plan.devices.get(name, Footprint())
        uses.append(MemoryUse(name, f"{layers} of {plan.layers} layers", budget, footprint, projector_on(name)))
    holds = f"{plan.layers - plan.options.gpu_layers} of {plan.layers} layers"
    if plan.options.cpu_experts:
        holds += f" and the experts of {plan.options.cpu_experts}"
    if plan.options.cpu_feed_forward:
        holds += f" and the feed-forward weights of {plan.options.cpu_feed_forward}"
    return [*uses, MemoryUse("RAM", holds, None, plan.host, projector_on(None))]


def settings_in_force(overview: Overview) -> Iterator[ShownSetting]:
    """Yields each catalog key in the catalog's order, with the value that applies and where that comes from."""
    spec, options = overview.spec, overview.plan.options
    groups = {"prefixes": _prefix_settings, "rope": _rope_settings, "sampling": _sampling_settings}
    for name in Entry.model_fields:
        written, source = getattr(spec, name), spec.origins.get(name, "default")
        match name:
            case _ if name in groups:
                yield from groups[name](overview)
            case "pooling":
                yield ShownSetting(name, options.pooling, source if written or not options.pooling else "GGUF")
            case "template":
                yield _template_setting(overview)
            case "path":
                yield ShownSetting(name, str(options.files.path), spec.origins.get("hf", source) if spec.hf else source)
            case "projector":
                found = str(options.files.projector.path) if options.files.projector else None
                yield ShownSetting(name, found, f"{source} ({written})" if isinstance(written, str) else source)
            case "draft":
                found = _drafter_name(overview.plan)
                yield ShownSetting(name, found, source if found == str(written) else f"{source} ({written})")
            case "adapters":
                listed = [{"source": str(adapter.source), "scale": adapter.scale} for adapter in spec.adapters]
                yield ShownSetting(name, listed, source)
            case "context" | "gpu_layers" | "kv_cache" | "attention" | "expert_cache":
                value = (options.expert_cache or "off") if name == "expert_cache" else getattr(options, name)
                yield ShownSetting(name, value, source if value == written else f"{source} ({written})")
            case _:
                yield ShownSetting(name, list(written) if isinstance(written, tuple) else written, source)


def format_parameter_count(count: int) -> str:
    """Returns a text such as "7.6B" or "135M"."""
    millions = count / 1e6
    return f"{count / 1e9:.1f}B" if round(millions) >= 1000 else f"{millions:.3g}M"


def format_setting(value: object) -> str:
    if value is None or value == []:
        return "-"
    if isinstance(value, str):
        return value
    return f"{value:.10g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _drafter_name(plan: Plan) -> str | None:
    if plan.draft and plan.draft.files.weights == plan.options.files.weights:
        return "its own MTP head"
    return str(plan.draft.files.path) if plan.draft else None


def _rope_settings(overview: Overview) -> Iterator[ShownSetting]:
    spec, info = overview.spec, overview.info
    if not has_rope(info):
        return
    own = file_rope(info)
    for key, value in effective_rope(spec.rope, info, overview.plan.options.context):
        if value is None:  # the one scaling that only a file can ask for
            value, source = "longrope", "GGUF"
        elif value == getattr(spec.rope, key):
            source = spec.origins.get(f"rope.{key}", "catalog")
        elif value != getattr(own, key):
            derived_from = "rope.factor" if key == "scaling" else "rope.scaling"
            source = f"{spec.origins.get(derived_from, 'catalog')} (derived)"
        else:
            source = "GGUF" if getattr(info.rope, key) or key == "original_context" else "default"
        yield ShownSetting(f"rope.{key}", value, source)


def _sampling_settings(overview: Overview) -> Iterator[ShownSetting]:
    spec, recommended = overview.spec, overview.info.sampling
    for key, value in spec.sampling.over(recommended).model_dump(mode="json").items():
        fallback = "GGUF" if key in recommended.model_fields_set else "default"
        yield ShownSetting(f"sampling.{key}", value, spec.origins.get(f"sampling.{key}", fallback))


def _prefix_settings(overview: Overview) -> Iterator[ShownSetting]:
    spec, info = overview.spec, overview.info
    for input_type in get_args(InputType):
        key, prefix = f"prefixes.{input_type}", prefix_for(input_type, spec, info)
        yield ShownSetting(key, prefix or None, spec.origins.get(key, "GGUF" if prefix else "default"))


def _template_setting(overview: Overview) -> ShownSetting:
    spec = overview.spec
    if spec.template:
        return ShownSetting("template", str(spec.template), spec.origins.get("template", "catalog"))
    if overview.info.template or overview.info.tool_template:
        return ShownSetting("template", "embedded", "GGUF")
    if spec.fallback_template and overview.format:
        return ShownSetting("template", spec.fallback_template, spec.origins.get("fallback_template", "catalog"))
    return ShownSetting("template", "plain" if overview.format else None, "default")

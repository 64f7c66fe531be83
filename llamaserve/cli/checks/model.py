"""Checks a model's settings, then runs it as the server would."""

import asyncio
from collections.abc import Iterator, Sequence

from llamaserve.cli.checks.finding import Finding
from llamaserve.cli.checks.projector import check_projector, judge_unused_projectors
from llamaserve.cli.checks.replies import QUESTIONS, judge_replies, requests
from llamaserve.cli.checks.template import judge_template
from llamaserve.cli.overview import look_at
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Notice
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import EmbedRequest, RerankRequest
from llamaserve.core.units import format_size
from llamaserve.registry.planning.rope import has_rope, scaling_lines
from llamaserve.registry.probe import find_devices
from llamaserve.service.models.card import ModelCard
from llamaserve.service.overview import Overview
from llamaserve.service.reply import fold
from llamaserve.service.service import Service
from llamaserve.settings import Settings


def check_model(model: str, settings: Settings) -> Iterator[Finding]:
    overview = look_at(model, settings)
    yield from (_judge_notice(notice, overview) for notice in overview.notices)
    if overview.format:
        yield from judge_template(overview.spec, overview.info, overview.format.template_source)
    try:
        devices = find_devices(overview.spec.rpc)
        findings, card = asyncio.run(_run(overview, settings.model_copy(update={"models": [model]})))
    except LlamaserveError as error:
        yield Finding("fault", "does not run", error.message)
        return
    yield judge_placement(overview.spec, devices, card)
    yield from findings


def judge_placement(spec: ModelSpec, devices: Sequence[Device], card: ModelCard) -> Finding:
    in_ram = f"{format_size(card.host_bytes)} in RAM"
    if card.device_bytes or not devices:
        on_devices = f"{format_size(card.device_bytes)} on devices and " if devices else ""
        return Finding("ok", "loaded", f"a context of {card.context} tokens, with {on_devices}{in_ram}")
    message = f"Nothing of the model is on {' or '.join(device.name for device in devices)}, and {in_ram}."
    if spec.gpu_layers == 0:
        return Finding("fault", "GPU unused", message, ("gpu_layers: auto",))
    if spec.gpu_memory is not None and spec.gpu_memory < (free := min(device.free for device in devices)):
        return Finding("fault", "GPU unused", message, (f"gpu_memory: {free // 2**20}MiB",))
    lines = () if spec.context == "auto" else ("context: auto",)
    return Finding("fault", "GPU unused", f"{message} Close the programs that hold the GPU's memory.", lines)


def _judge_notice(notice: Notice, overview: Overview) -> Finding:
    info = overview.info
    if notice.code == "context_past_training":
        context = overview.plan.options.context
        line = scaling_lines(info, context) if has_rope(info) else f"context: {info.trained_context}"
        return Finding("fault", "context past training", notice.message, (line,))
    if notice.code == "broken_template":
        return Finding("fault", "wrong template", notice.message)
    if notice.code == "gpu_unused":
        return Finding("fault", "GPU unused", notice.message)
    return Finding("note", notice.code.replace("_", " "), notice.message)


async def _run(overview: Overview, settings: Settings) -> tuple[list[Finding], ModelCard]:
    spec, info = overview.spec, overview.info
    async with Service(settings) as service:
        if info.kind == "chat":
            replies = await asyncio.gather(*(fold(service.generate(request)) for request in requests(spec)))
            findings = list(judge_replies([reply.choices[0] for reply in replies], spec, info))
            files = overview.plan.options.files
            findings += judge_unused_projectors(spec, files)
            if files.projector:
                findings.append(await check_projector(service, spec, files.projector))
        else:
            encoded = await service.encode(
                EmbedRequest(model=spec.name, inputs=QUESTIONS)
                if info.kind == "embedding"
                else RerankRequest(model=spec.name, query=QUESTIONS[0], documents=QUESTIONS)
            )
            findings = [Finding("ok", info.kind, f"{len(encoded.rows)} texts gave rows of {len(encoded.rows[0])}")]
        return findings, await service.model(spec.name)

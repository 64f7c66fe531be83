"""Checks a model's settings, then runs it as the server would, with a picture if it has a projector."""

import asyncio
import base64
import io
import json
from collections.abc import Iterator, Sequence

from PIL import Image

from llamaserve.cli.checks import Finding
from llamaserve.cli.checks.replies import QUESTIONS, build_requests, judge_replies
from llamaserve.cli.checks.template import judge_template
from llamaserve.cli.overview import build_overview
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Notice
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.pictures import Picture
from llamaserve.core.requests import ChatRequest, EmbedRequest, Message, RerankRequest
from llamaserve.core.sampling import Sampling
from llamaserve.core.units import format_size
from llamaserve.registry.downloads.companions import projectors_near
from llamaserve.registry.planning.rope import has_rope, scaling_lines
from llamaserve.registry.probe import find_devices
from llamaserve.service.models.card import ModelCard
from llamaserve.service.overview import Overview
from llamaserve.service.reply import fold
from llamaserve.service.service import Service
from llamaserve.settings import Settings

_PICTURE_SIZE = 448, 112  # a strip, which most models cut into few tiles


def check_model(model: str, settings: Settings) -> Iterator[Finding]:
    overview = build_overview(model, settings)
    yield from (_judge_notice(notice, overview) for notice in overview.notices)
    if overview.format:
        yield from judge_template(overview.spec, overview.info, overview.format.template_source)
    try:
        devices = find_devices(overview.spec.rpc)
        findings, card = asyncio.run(_run_model(overview, settings.model_copy(update={"models": [model]})))
    except LlamaserveError as error:
        yield Finding("fault", "does not run", error.message)
        return
    yield judge_placement(overview.spec, devices, card)
    yield from findings


def judge_placement(spec: ModelSpec, devices: Sequence[Device], card: ModelCard) -> Finding:
    """Says where the model was loaded, and gives the fix if there is a GPU that it does not use."""
    in_ram = f"{format_size(card.host_bytes)} in RAM"
    if card.device_bytes or not devices:
        on_devices = f"{format_size(card.device_bytes)} on devices and " if devices else ""
        return Finding("ok", "loaded", f"a context of {card.context} tokens, with {on_devices}{in_ram}")
    message = f"Nothing of the model is on {' or '.join(device.name for device in devices)}, and {in_ram}."
    if spec.gpu_layers == 0:
        return Finding("fault", "GPU unused", message, ("gpu_layers: auto",))
    free = min(device.free for device in devices)
    if spec.gpu_memory is not None and spec.gpu_memory < free:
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


async def _run_model(overview: Overview, settings: Settings) -> tuple[list[Finding], ModelCard]:
    """Loads the model and sends it requests of its kind. Returns the findings, and its card while loaded."""
    spec, info = overview.spec, overview.info
    async with Service(settings) as service:
        if info.kind == "chat":
            replies = await asyncio.gather(*(fold(service.generate(request)) for request in build_requests(spec)))
            findings = list(judge_replies([reply.choices[0] for reply in replies], spec, info))
            files = overview.plan.options.files
            findings += judge_unused_projectors(spec, files)
            if files.projector:
                findings.append(await _check_vision(service, spec, files.projector))
        else:
            encoded = await service.encode(
                EmbedRequest(model=spec.name, inputs=QUESTIONS)
                if info.kind == "embedding"
                else RerankRequest(model=spec.name, query=QUESTIONS[0], documents=QUESTIONS)
            )
            findings = [Finding("ok", info.kind, f"{len(encoded.rows)} texts gave rows of {len(encoded.rows[0])}")]
        return findings, await service.models.describe(spec.name)


async def _check_vision(service: Service, spec: ModelSpec, projector: ModelFiles) -> Finding:
    """Shows the model a red picture, and checks that it names the color."""
    file = io.BytesIO()
    Image.new("RGB", _PICTURE_SIZE, "red").save(file, "PNG")
    picture = Picture(base64.b64encode(file.getvalue()).decode())
    question = Message("user", f"{picture.mark}What color is this image?", pictures=(picture,))
    request = ChatRequest(
        model=spec.name, messages=(question,), max_tokens=48, reasoning_budget=0, sampling=Sampling(temperature=0)
    )
    try:
        answer = (await fold(service.generate(request))).choices[0].text.strip()
    except LlamaserveError as error:
        return Finding("fault", "projector", error.message)
    message = f"with {projector.path.name}, the model says of a red picture: {answer[:80]!r}"
    if "red" in answer.lower():
        return Finding("ok", "projector", message)
    return Finding("note", "projector", f"{message}. That is wrong, so the projector may be another model's.")


def judge_unused_projectors(spec: ModelSpec, files: ModelFiles) -> Iterator[Finding]:
    near = projectors_near(files.path) if spec.path and spec.projector == "auto" and not files.projector else []
    if near:
        message = f"{near[0].name} lies beside the model, but is not known to be its own. If it is, name it."
        yield Finding("note", "projector", message, (f"projector: {json.dumps(str(near[0]), ensure_ascii=False)}",))

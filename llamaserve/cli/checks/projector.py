"""Whether a model that has a projector can read a picture, and whether one without has been overlooked."""

import base64
import io
import json
from collections.abc import Iterator

from PIL import Image

from llamaserve.cli.checks.finding import Finding
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.pictures import Picture
from llamaserve.core.requests import ChatRequest, Message
from llamaserve.core.sampling import Sampling
from llamaserve.registry.downloads.companions import projectors_near
from llamaserve.service.reply import fold
from llamaserve.service.service import Service

_SIZE = 448, 112  # a strip, which most models cut into few tiles


async def check_projector(service: Service, spec: ModelSpec, projector: ModelFiles) -> Finding:
    Image.new("RGB", _SIZE, "red").save(file := io.BytesIO(), "PNG")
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
    if spec.path and spec.projector == "auto" and not files.projector and (near := projectors_near(files.path)):
        message = f"{near[0].name} lies beside the model, but is not known to be its own. If it is, name it."
        yield Finding("note", "projector", message, (f"projector: {json.dumps(str(near[0]), ensure_ascii=False)}",))

"""Pictures in a worker's prompts. The first one loads the projector and the libraries, so text pays for neither."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from llamaserve.core.errors import InvalidRequest, LlamaserveError, ModelUnavailable
from llamaserve.core.events import Notice
from llamaserve.core.machine.engine import install_command
from llamaserve.core.model.plan import ProjectorPlan
from llamaserve.core.pictures import Picture
from llamaserve.llama.loading.model import LoadedModel
from llamaserve.scheduler.tokens import MEDIA_ID, Media, Tokens
from llamaserve.worker.tile_encoder import TileEncoder, TileRequest

if TYPE_CHECKING:
    from llamaserve.llama.projector import Projector

_ON_THE_CPU = Notice(
    "projector_on_cpu",
    "The GPU has no room for the projector beside the model, so pictures are encoded on the CPU, which is slower. "
    "A lower `context` makes room.",
)


@dataclass(eq=False)
class PromptPictures:
    """The scheduler's `Pictures`. It holds its own embeddings, which the cache may drop before they are prefilled."""

    encoder: TileEncoder
    media: tuple[Media, ...]
    tiles: dict[bytes, TileRequest]
    _submitted: set[TileRequest] = field(default_factory=set)

    def encode_from(self, length: int) -> None:
        for media in self.media:
            tile = self.tiles[media.key]
            if media.end > length and tile not in self._submitted:
                self._submitted.add(tile)
                self.encoder.submit(tile)

    @property
    def is_encoding(self) -> bool:
        return any(tile.result is None for tile in self._submitted)

    @property
    def error(self) -> LlamaserveError | None:
        return next((tile.result for tile in self._submitted if isinstance(tile.result, LlamaserveError)), None)

    def encoded(self, media: Media) -> Any:
        return self.tiles[media.key].result

    def cancel(self) -> None:
        for tile in self._submitted:
            tile.is_wanted = False


class Vision:
    """Lays pictures out in prompts, on the answering thread. The scheduler has them encoded when it needs them."""

    def __init__(
        self, plan: ProjectorPlan | None, loaded: LoadedModel, max_batch: int, wake: Callable[[], None]
    ) -> None:
        self._plan, self._loaded, self._max_batch, self._wake = plan, loaded, max_batch, wake
        self._opened: tuple[Projector, TileEncoder] | None = None

    def add_picture(
        self, tokens: Tokens, picture: Picture, tiles: dict[bytes, TileRequest], notices: list[Notice]
    ) -> None:
        """Appends the picture to `tokens`, from its size alone, and adds to `tiles` and `notices`."""
        projector, _ = self._open()
        assert self._plan
        n_rows = 0
        for index, chunk in enumerate(projector.cut(picture.size)):
            if isinstance(chunk, list):
                tokens.extend(chunk)
                continue
            if not projector.is_causal and chunk.rows > self._max_batch:
                raise InvalidRequest(
                    f"This model reads a picture's {chunk.rows} tokens at once, and its steps hold {self._max_batch}. "
                    "Raise `context`, or lower `image_tokens`, in the catalog."
                )
            key = hashlib.sha256(repr((self._plan.files, projector.limit, picture.digest, index)).encode()).digest()
            tiles.setdefault(key, TileRequest(key, picture, index))
            media = Media(len(tokens), chunk.rows, chunk.positions, key, projector.is_causal)
            tokens.extend([MEDIA_ID] * chunk.rows, media)
            n_rows += chunk.rows
        notices += _limit_notices(self._plan.image_tokens, projector.limit, n_rows)
        if not self._plan.device and self._loaded.options.gpu_layers and not self._loaded.options.rpc:
            notices.append(_ON_THE_CPU)

    def prompt_pictures(self, tokens: Tokens, tiles: dict[bytes, TileRequest]) -> PromptPictures | None:
        return PromptPictures(self._open()[1], tokens.media, tiles) if tiles else None

    def close(self) -> None:
        if self._opened:
            projector, encoder = self._opened
            encoder.close()
            projector.close()

    def _open(self) -> "tuple[Projector, TileEncoder]":
        """Returns the projector and its encoder, and loads them the first time."""
        if not self._plan:
            raise InvalidRequest("This model has no projector, so it can't see. Remove the pictures.")
        if not self._opened:
            try:
                from llamaserve.llama.projector import Projector
            except (OSError, RuntimeError):
                fix = f"Install one that can: {install_command()}"
                raise ModelUnavailable(
                    f"This engine was built without mtmd, so it can't read pictures. {fix}"
                ) from None
            projector = Projector(self._plan, self._loaded.model, self._loaded.threads, self._max_batch)
            self._opened = projector, TileEncoder(projector, self._wake)
        return self._opened


def _limit_notices(written: int | None, in_force: int | None, n_rows: int) -> list[Notice]:
    """Returns a warning if the catalog's `image_tokens`, given as `written`, could not be followed."""
    if written and n_rows > written:
        why = f"this model decides for itself, and a picture took {n_rows} tokens"
    elif written and written != in_force:
        why = f"this model reads a picture in one step, which holds {in_force} tokens"
    else:
        return []
    return [Notice("image_tokens_ignored", f"`image_tokens: {written}` was not applied: {why}.")]

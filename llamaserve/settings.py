"""Server options: flags first, then LLAMASERVE_* variables, then these defaults."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from llamaserve.core.model.overrides import Override
from llamaserve.core.units import parse_size


def _parse_size(value: object) -> object:
    return parse_size(value) if isinstance(value, str) else value


def _parse_names(value: object) -> object:
    """Reads an environment variable that holds a JSON list, or names with commas between."""
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.startswith('["') else [name.strip() for name in value.split(",") if name.strip()]


Size = Annotated[ByteSize, BeforeValidator(_parse_size)]
Names = Annotated[list[str], NoDecode, BeforeValidator(_parse_names)]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())]  # noqa: PTH111


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="LLAMASERVE_", env_ignore_empty=True)

    catalog: AbsolutePath | None = Field(None, description="The catalog file.")
    models: Names = Field([], description="Names, GGUF paths or repos to serve beside the catalog and load first.")
    overrides: list[Override] = Field([], description="Catalog keys for `models`, as JSON pairs of a key and its text.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8080, ge=0, le=65535, description="The port to listen on.")
    cache_dir: AbsolutePath = Field(
        default_factory=lambda: platformdirs.user_cache_path("llamaserve"),
        description="Holds converted models, caches and the list of downloads, which go to the Hub's cache.",
    )
    disk_cache: Size = Field(ByteSize(0), description="Size of the prompt cache on disk; 0 is off.")
    ram_cache: Size | None = Field(None, description="Size of each model's prompt cache in RAM.")
    response_store: Size = Field(ByteSize(128 * 2**20), description="Size of the Responses kept in RAM; 0 keeps none.")
    response_seconds: float = Field(86_400, gt=0, description="How long a response is kept after its last use.")
    threads: int | None = Field(None, ge=1, le=512, description="Engine threads; unset adapts, up to the cores.")
    stall_seconds: float = Field(20, ge=1, description="How long a worker may make no progress before it is killed.")
    log_level: Literal["debug", "info", "warning"] = Field(
        "info", description="How much is logged. `debug` adds the workers' own output."
    )
    unknown_model: Literal["error", "default"] = Field("error", description="What an unknown model name gets.")
    api_key: SecretStr | None = Field(None, description="The key that clients must send.")
    no_auth: bool = Field(False, description="Listen beyond loopback without a key.")
    allow_origin: Names = Field([], description="More origins that may call the server and manage models.")
    allow_host: Names = Field([], description="More Host names that a loopback server answers to.")
    shutdown_seconds: float = Field(
        30, ge=0, le=86_400, description="How long running replies may go on after SIGTERM."
    )

    max_body: Size = Field(ByteSize(32 * 2**20), description="The largest request body.")
    max_bodies: Size = Field(
        ByteSize(64 * 2**20), description="The most that large request bodies may hold at once. Others wait."
    )
    max_reply: Size = Field(
        ByteSize(32 * 2**20), description="The largest reply of text or tokens that is not streamed."
    )
    max_nesting: int = Field(64, ge=1, description="The deepest nesting of JSON in a request.")
    max_objects: int = Field(200_000, ge=1, description="The most JSON objects and arrays in a request.")
    max_values: int = Field(2_000_000, ge=1, description="The most JSON values in a request.")
    max_messages: int = Field(10_000, ge=1, description="The most messages in a conversation.")
    max_stop_strings: int = Field(256, ge=1, description="The most stop strings in a request.")
    max_choices: int = Field(64, ge=1, description="The most replies to one request: `n` times its prompts.")
    max_schema: Size = Field(ByteSize(2**20), description="The largest schema, grammar or set of tools.")
    max_inputs: int = Field(2048, ge=1, description="The most texts to embed or rerank in a request.")
    max_pictures: int = Field(
        100, ge=1, description="The most pictures in a request. Past it, the oldest that tools returned are left out."
    )
    max_picture_pixels: int = Field(2**26, ge=1, le=178_000_000, description="The most pixels in one picture.")
    max_queue: int = Field(256, ge=1, description="The most requests that run or wait at once.")
    max_unread: Size = Field(ByteSize(16 * 2**20), description="The most of a stream that is kept for a slow reader.")

"""llama-server's routes that have no counterpart here. Each says what to do in its place."""

from functools import partial

from llamaserve.api.http.errors import llamacpp_error
from llamaserve.api.http.route import not_offered

_NO_AUDIO = "This server neither reads nor makes audio. Use a speech server for it."
_NO_RESUMING = "A stream can't be resumed here. Send the request again: its prompt is in the cache."
_NO_TOOLS = "This server runs no tools and fetches no URL. Send `tools` with a chat, and run their calls in the client."

_refused = partial(not_offered, errors=llamacpp_error)

ROUTES = (
    _refused("POST", "/props", "Settings are not changed through the API here. Run `llamaserve catalog --edit`."),
    _refused(
        "POST",
        "/lora-adapters",
        "Scales are not set for all requests here. Send the same list as a request's `lora`, or set `scale` in the "
        "entry's `adapters`.",
    ),
    _refused(
        "POST",
        "/slots/{id_slot}",
        "Slots are not saved, restored or erased here. The server caches prompts by itself, and with --disk-cache it "
        "keeps them across restarts.",
    ),
    _refused("GET", "/models/sse", "There is no stream of events. GET /v1/models has each `state` and `progress`."),
    _refused(
        "POST",
        "/v1/chat/completions/control",
        "A running reply can't be steered. Limit its reasoning with `reasoning_budget`, or close the connection.",
    ),
    _refused("POST", "/v1/systemone", "System One is not supported. Ask /v1/chat/completions with a schema."),
    _refused("GET", "/v1/stream", _NO_RESUMING),
    _refused("DELETE", "/v1/stream", "To cancel a reply here, close its connection."),
    _refused("POST", "/v1/streams/lookup", _NO_RESUMING),
    _refused("POST", "/tts", _NO_AUDIO),
    _refused("POST", "/v1/audio/speech", _NO_AUDIO),
    _refused("POST", "/v1/audio/transcriptions", _NO_AUDIO),
    _refused("GET", "/tools", _NO_TOOLS),
    _refused("POST", "/tools", _NO_TOOLS),
    _refused("GET", "/cors-proxy", _NO_TOOLS),
    _refused("POST", "/cors-proxy", _NO_TOOLS),
)

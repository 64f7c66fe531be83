"""Anthropic's Messages API."""

from llamaserve.api.anthropic.body import MessagesBody
from llamaserve.api.anthropic.writer import MessageWriter
from llamaserve.api.http.errors import anthropic_error
from llamaserve.api.http.route import Result, Route
from llamaserve.api.replies.writer import respond
from llamaserve.service.service import Service


async def create_message(service: Service, body: MessagesBody) -> Result:
    """Reply to a conversation in Anthropic's form."""
    return await respond(service, body.to_request(), MessageWriter(body.model), body.stream)


async def count_message_tokens(service: Service, body: MessagesBody) -> Result:
    """Count the tokens of a conversation in Anthropic's form."""
    return {"input_tokens": await service.count_tokens(body.to_request())}


ROUTES = (
    Route("POST", "/v1/messages", create_message, MessagesBody, anthropic_error),
    Route("POST", "/v1/messages/count_tokens", count_message_tokens, MessagesBody, anthropic_error),
)

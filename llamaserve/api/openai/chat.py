from llamaserve.api.encoding import Json, to_json
from llamaserve.api.http.route import Result
from llamaserve.api.openai.chat_body import ChatBody
from llamaserve.api.openai.writer import ChoicesWriter, StreamOptions
from llamaserve.api.replies.logprobs import logprob_entries
from llamaserve.api.replies.writer import respond
from llamaserve.core.events import (
    Accepted,
    ArgumentsDelta,
    CallStarted,
    Event,
    Finished,
    ReasoningDelta,
    TextDelta,
    TokenLogprob,
)
from llamaserve.core.requests import Generation
from llamaserve.service.reply import Choice
from llamaserve.service.service import Service


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: Generation, options: StreamOptions) -> None:
        super().__init__(options, request.top_logprobs is not None)
        self._choices = request.choices

    def whole_choice(self, index: int, choice: Choice) -> Json:
        return {"message": _message(choice)}

    def logprobs(self, choice: int, tokens: list[TokenLogprob]) -> Json:
        return {"content": logprob_entries(tokens), "refusal": None}

    def choice_frames(self, event: Event) -> str:
        match event:
            case TextDelta():
                return self.chunk(event.choice, f'"delta":{{"content":{to_json(event.text)}}}')
            case ReasoningDelta():
                return self.chunk(event.choice, f'"delta":{{"reasoning_content":{to_json(event.text)}}}')
            case ArgumentsDelta():
                return self._call_chunk(event.choice, {"index": event.index, "function": {"arguments": event.text}})
            case CallStarted():
                return self._call_chunk(event.choice, {"index": event.index, **_call(event.id, event.name, "")})
            case Accepted():
                opening = '"delta":{"role":"assistant","content":""}'
                return "".join(self.chunk(choice, opening) for choice in range(self._choices))
            case Finished():
                return self.last_chunk(event, {"delta": {}})
        return ""

    def _call_chunk(self, choice: int, call: Json) -> str:
        return self.chunk(choice, f'"delta":{{"tool_calls":[{to_json(call)}]}}')


def _message(choice: Choice) -> Json:
    message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.reasoning:
        message["reasoning_content"] = choice.reasoning
    if choice.calls:
        message["content"] = choice.text or None
        message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in choice.calls]
    return message


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


async def chat(service: Service, body: ChatBody) -> Result:
    """Reply to a conversation."""
    request = body.to_request()
    return await respond(service.generate(request), ChatWriter(request, body.stream_options), body.stream)


async def count_tokens(service: Service, body: ChatBody) -> Result:
    """Count a conversation's tokens."""
    return {"object": "response.input_tokens", "input_tokens": await service.count_tokens(body.to_request())}

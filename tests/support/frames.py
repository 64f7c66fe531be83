"""Reads replies as they are on the wire."""

import json


def events(response):
    """The JSON of each server-sent event, without OpenAI's closing [DONE]."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "text/event-stream"
    frames = [frame.removeprefix("data: ") for frame in response.text.split("\n\n") if frame.startswith("data: ")]
    return [json.loads(frame) for frame in frames if frame != "[DONE]"]


def ignored_fields(reply):
    """The fields that a reply's warnings say were not applied."""
    messages = [warning["message"] for warning in reply.get("warnings", []) if warning["code"] == "ignored_field"]
    return {message.split("`")[1] for message in messages}

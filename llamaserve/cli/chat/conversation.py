"""A conversation's messages and settings, and the printing of each reply."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llamaserve.cli.chat.connection import Connection
from llamaserve.cli.chat.syntax import as_content, split_at_pictures
from llamaserve.cli.terminal import error_console, print_model_text, print_note, print_warning
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.text import one_line, printable

Message = dict[str, Any]


@dataclass
class Conversation:
    connection: Connection
    system: str | None = None
    verbose: bool = False
    encoding: str | None = None  # of files and piped input that are not Unicode
    parameters: dict[str, Any] = field(default_factory=dict)  # fields of each request
    messages: list[Message] = field(default_factory=list)  # questions and answers, in turns
    attachments: list[Any] = field(default_factory=list)  # the content parts of files, for the next message
    _unanswered: Message | None = None

    def attach(self, part: Any) -> None:
        """Keeps a file for the next message. The server counts it now, so that one it can't read is refused now."""
        body = {"model": self.connection.model, "messages": [{"role": "user", "content": [part]}]}
        tokens = self.connection.client.call("/v1/chat/completions/input_tokens", body)["input_tokens"]
        self.attachments.append(part)
        print_note(f"Attached {one_line(part['file']['filename'])}: about {tokens:,} tokens.")

    def ask(self, text: str, typed: str | None = None) -> None:
        """Sends a message and prints the reply. If `typed` is given, only the pictures that it names are sent."""
        content = self._build_content(text, text if typed is None else typed)
        if self.attachments:
            content = [*self.attachments, *(as_content([content]) if isinstance(content, str) else content)]
        self._unanswered, self.attachments = {"role": "user", "content": content}, []
        self._answer(self.messages, self._unanswered)

    def retry(self) -> None:
        """Asks the last question again. Its old answer stays until there is a new one."""
        if self._unanswered:
            self._answer(self.messages, self._unanswered)
        elif len(self.messages) >= 2:
            self._answer(self.messages[:-2], self.messages[-2])
        else:
            raise InvalidRequest("There is nothing to retry. Send a message first.")

    def set_messages(self, messages: list[Message]) -> None:
        self.messages, self._unanswered = messages, None

    def _answer(self, before: list[Message], question: Message) -> None:
        """Prints the reply as it comes. What was printed joins the messages, even if it is then interrupted."""
        instructions = [{"role": "system", "content": self.system}] if self.system else []
        body = {"model": self.connection.model, "messages": [*instructions, *before, question], "stream": True}
        reply = _PrintedReply()
        try:
            for chunk in self.connection.client.stream("/v1/chat/completions", self.parameters | body):
                reply.add(chunk)
        finally:
            if not (reply.text and reply.text[-1].endswith("\n")):
                print(flush=True)
            if reply.text:
                self.set_messages([*before, question, {"role": "assistant", "content": "".join(reply.text)}])
        for warning in reply.warnings:
            print_warning(warning["message"])
        if self.verbose:
            print_note(describe_timings(reply.timings))

    def _build_content(self, text: str, typed: str) -> Any:
        """Returns the text, or content parts with its pictures if it names any and the model has vision."""
        paths = [piece for piece in split_at_pictures(typed) if isinstance(piece, Path)]
        if not paths:
            return text
        model = self.connection.model
        if "image" not in self.connection.client.model(model)["architecture"]["input_modalities"]:
            print_warning(f"{model} can't see pictures, so it gets only the name of {paths[0]}.")
            return text
        for path in paths:
            print_note(f"Added the picture {path}")
        return as_content(split_at_pictures(text, only=paths))


@dataclass
class _PrintedReply:
    text: list[str] = field(default_factory=list)
    warnings: list[Any] = field(default_factory=list)
    timings: Any = None
    _is_thinking: bool = False

    def add(self, chunk: Any) -> None:
        self.warnings += chunk.get("warnings", [])
        self.timings = chunk.get("timings", self.timings)
        for choice in chunk["choices"]:
            thought, text = choice["delta"].get("reasoning_content"), choice["delta"].get("content")
            if thought:
                error_console.print(printable(thought), style="dim", end="")
                self._is_thinking = True
            if text:
                if self._is_thinking:
                    error_console.print("\n")
                    self._is_thinking = False
                self.text.append(text)
                print_model_text(text)


def describe_timings(timings: Any) -> str:
    def phase(tokens: int, milliseconds: float) -> str:
        is_measurable = tokens >= 2 and milliseconds >= 1  # several tokens can arrive at once
        speed = f", {1000 * tokens / milliseconds:.1f} tokens/s" if is_measurable else ""
        return f"in {milliseconds / 1000:.2f} s{speed}"

    prefilled, cached, generated = timings["prompt_n"], timings["cache_n"], timings["predicted_n"]
    prefill = phase(prefilled, timings["prompt_ms"])
    decode = phase(generated - 1, timings["predicted_ms"])  # the first token comes from the prefill
    unit = "token" if generated == 1 else "tokens"
    return f"Prompt: {prefilled + cached} tokens ({cached} cached) {prefill}. Reply: {generated} {unit} {decode}."

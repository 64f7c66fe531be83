"""Turns the name of a model that can't be had, such as one from Ollama's registry, into words to search the Hub for."""

import re

OLLAMA_HOST = re.compile(r"\A(?:https?://)?(?:www\.)?(?:ollama\.com|registry\.ollama\.ai)/(?:library/)?", re.IGNORECASE)
_OLLAMA_TAGGED = re.compile(r"[\w.-]{2,80}:[\w.-]{1,80}", re.ASCII)  # one letter would be a drive
# The words that name a file's format and not its model.
_FORMAT = re.compile(
    r"(?<![a-z0-9])(i?q\d\w*|b?fp?(?:8|16|32)|(?:nv|mx)fp4|int\d|\d+bit|gguf|awq|gptq|mlx|bnb|hf|latest)(?![a-z0-9])"
)
_MOST_WORDS = 8


def is_ollama_name(name: str) -> bool:
    """Returns whether the name has a form that only Ollama's have: `llama3.2:3b`, or an address in its registry."""
    name = name.strip()
    return bool(OLLAMA_HOST.match(name) or _OLLAMA_TAGGED.fullmatch(name)) and not name.lower().endswith(".gguf")


def search_words(name: str) -> str:
    """Returns the words of a model's name, without its owner and its format. They are safe to paste into a shell."""
    model = name[:500].strip().rstrip("/").removesuffix("/tags").rpartition("/")[2].lower()
    # Ollama writes `llama3.2` and `gemma3`, where repos have `Llama-3.2` and `gemma-3`.
    model = re.sub(r"\A([a-z]{3,})(?=\d)", r"\1 ", _FORMAT.sub(" ", model))
    return " ".join(re.findall(r"[a-z0-9]+(?:\.[0-9][a-z0-9]*)*", model)[:_MOST_WORDS])


def search_command(name: str) -> str:
    return f"llamaserve search {search_words(name)}".rstrip()


def explain_ollama_name(name: str) -> str:
    """Returns a sentence for a name from Ollama's registry, with a space before it, or "" for any other name."""
    if not is_ollama_name(name):
        return ""
    return f" llamaserve does not pull from Ollama's registry; `{search_command(name)}` finds its models on the Hub."

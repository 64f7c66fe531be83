"""Asks the Hub how large a model is before it is downloaded. This runs in a child, as a download does."""

from fnmatch import fnmatchcase

from huggingface_hub import get_hf_file_metadata, hf_hub_url, model_info

from llamaserve.registry.downloads.proxies import respell_socks_proxies
from llamaserve.registry.downloads.quants import choose_gguf, models_among
from llamaserve.registry.repo import RepoRef

_TIMEOUT = 5  # seconds; someone is looking at a list


def weights_size(hf: str) -> int | None:
    """The bytes of the GGUF that a pull would choose, or else of the safetensors. None if the Hub does not tell."""
    ref = RepoRef.parse(hf)
    respell_socks_proxies()
    try:
        info = model_info(ref.repo, revision=ref.revision, timeout=_TIMEOUT)
        files = [sibling.rfilename for sibling in info.siblings or ()]
        safetensors = [file for file in files if fnmatchcase(file, "model*.safetensors")]
        wanted = choose_gguf(ref, files) if ref.file or models_among(files) else safetensors
        urls = (hf_hub_url(ref.repo, file, revision=info.sha) for file in wanted)
        return sum(get_hf_file_metadata(url, timeout=_TIMEOUT).size or 0 for url in urls) or None
    except Exception:  # the client's errors change between versions, and a download explains each
        return None

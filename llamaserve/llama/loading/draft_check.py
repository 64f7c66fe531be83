"""Checks whether a file can draft for a model, and what that costs. This is a dry load, so it runs in a child."""

import re

import llama_cpp

from llamaserve.core.errors import EngineBroken, ModelUnavailable
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.memory_profile import DraftCosts
from llamaserve.core.model.plan import DraftPlan, LoadOptions
from llamaserve.llama.loading.header import Header, read_header
from llamaserve.llama.loading.model import Model, open_context, open_drafter, open_model, shares_cache
from llamaserve.llama.log import listen
from llamaserve.llama.log_patterns import HOST, caches, compute_sizes

_MOST_EXTRA_TOKENS = 128  # sizes of one family pad their vocabularies differently
_FIRST_COMPARED = 5  # the tokens before it are often renamed


def measure_draft(options: LoadOptions, files: ModelFiles) -> DraftCosts:
    try:
        return _measure(options, files)
    except EngineBroken:
        raise  # no fault of this file's, so it must not be remembered as one
    except ModelUnavailable as error:
        return DraftCosts(problem=error.message)


def _measure(options: LoadOptions, files: ModelFiles) -> DraftCosts:
    header, draft_header = read_header(options.files), read_header(files)
    is_own = files.weights == options.files.weights  # the head is in the model's own file
    is_head = _has_head(draft_header) and (
        is_own or "blk.0.attn_norm.weight" not in draft_header.tensors or shares_cache(draft_header)
    )
    if is_own and not is_head:  # the engine would abort
        return DraftCosts(problem="Its metadata names an MTP head, but the file lacks the head's weights.")
    with (
        open_model(options, header, dry=True, with_head=is_head) as model,
        open_context(model, options) as context,
    ):
        if not is_own:
            with open_model(LoadOptions(files=files, context=0), draft_header, dry=True, with_head=is_head) as other:
                if problem := _why_incompatible(model, other, is_head):
                    return DraftCosts(problem=problem)
        with listen() as log, open_drafter(DraftPlan(files, is_head), options, model, context, dry=True) as drafter:
            cells = drafter.options.context
            first = llama_cpp.llama_model_n_layer(model) if is_own else 0
            draft_caches = () if shares_cache(draft_header) else caches(log, cells, len(draft_header.tensors))
            kv = sum(len(cache.layers) * cache.cell_bytes * (cache.most_cells or cells) for cache in draft_caches)
            return DraftCosts(is_head, _weight_bytes(draft_header, first) + round(kv) + compute_sizes(log)[HOST])


def _has_head(header: Header) -> bool:
    return shares_cache(header) or any(name.endswith(".nextn.eh_proj.weight") for name in header.tensors)


def _weight_bytes(header: Header, first_block: int) -> int:
    """Returns the bytes of the blocks from `first_block` on, or of the whole file if that is 0."""
    blocks = {name: int(found[1]) for name in header.tensors if (found := re.match(r"blk\.(\d+)\.", name))}
    return sum(size for name, size in header.tensors.items() if blocks.get(name, 0) >= first_block)


def _why_incompatible(model: Model, other: Model, is_head: bool) -> str | None:
    if is_head and llama_cpp.llama_model_n_embd_out(model) != llama_cpp.llama_model_n_embd_out(other):
        return "It is the MTP head of a model of another width."
    if not llama_cpp.llama_model_has_decoder(other):
        return "It writes no text."
    ours, theirs = (llama_cpp.llama_model_get_vocab(each) for each in (model, other))
    assert ours and theirs
    sizes = llama_cpp.llama_vocab_n_tokens(ours), llama_cpp.llama_vocab_n_tokens(theirs)
    fix = "Choose a smaller model of the same family."
    if abs(sizes[0] - sizes[1]) > _MOST_EXTRA_TOKENS:
        return f"It has another vocabulary, of {sizes[1]} tokens against {sizes[0]}. {fix}"
    for token in range(_FIRST_COMPARED, min(sizes)):
        if llama_cpp.llama_vocab_get_text(ours, token) != llama_cpp.llama_vocab_get_text(theirs, token):
            return f"It has another vocabulary, which differs at token {token}. {fix}"
    return None

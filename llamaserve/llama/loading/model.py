"""Loads a model and makes its context, for real or as a dry run that allocates nothing."""

import atexit
import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import llama_cpp

from llamaserve.core.errors import BadModelFile, ModelUnavailable
from llamaserve.core.events import Notice
from llamaserve.core.machine.cores import usable_cores
from llamaserve.core.machine.ram import has_huge_pages
from llamaserve.core.model.memory_profile import EXPERT_TENSORS, FEED_FORWARD_TENSORS
from llamaserve.core.model.ollama_blobs import ollama_format_error
from llamaserve.core.model.plan import ALL_LAYERS, DraftPlan, LoadOptions, padded
from llamaserve.core.model.spec import Pooling, Rope
from llamaserve.core.wire import Loaded
from llamaserve.llama import native
from llamaserve.llama.kernels.hook import KernelHook
from llamaserve.llama.loading import rope
from llamaserve.llama.loading.devices import claim, engine_features, name_of
from llamaserve.llama.loading.header import Header, read_header
from llamaserve.llama.loading.repack import repack_pays
from llamaserve.llama.log import Transcript, listen
from llamaserve.llama.log_patterns import HOST, buffer_sizes, raise_if_out_of_memory

# These sizes were chosen by hand.
ENCODER_SEQUENCES = 64
DRAFT_CONTEXT = 4096  # for all slots together
_DRAFT_BATCH = 256
POOLING_TYPES: dict[Pooling, int] = {
    "mean": llama_cpp.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama_cpp.LLAMA_POOLING_TYPE_CLS,
    "last": llama_cpp.LLAMA_POOLING_TYPE_LAST,
}
_KV_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0, "q4_0": llama_cpp.GGML_TYPE_Q4_0}

Model = llama_cpp.llama_model_p
Context = llama_cpp.llama_context_p


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    context: Context
    options: LoadOptions
    threads: int
    report: Loaded
    close: Callable[[], None]
    drafter: "LoadedModel | None" = None  # a draft model, or an MTP head
    kernels: KernelHook | None = None


def max_outputs(parallel: int) -> int:
    """Returns the most tokens of one batch that may have logits."""
    return max(64, parallel)


def load(
    options: LoadOptions,
    threads: int | None = None,
    on_progress: Callable[[float], None] | None = None,
    draft: DraftPlan | None = None,
) -> LoadedModel:
    """Loads a model with its context, and its drafter if it has one. They live until the result's `close`."""
    header = read_header(options.files)
    with ExitStack() as stack, listen() as log:
        devices = stack.enter_context(claim_devices(options))
        model = stack.enter_context(
            open_model(options, header, devices, on_progress=on_progress, with_head=bool(draft and draft.is_head))
        )
        threads = threads or usable_cores()
        pool = stack.enter_context(_thread_pool(threads))
        kernels = KernelHook(options.kernels, threads) if options.kernels else None
        context = stack.enter_context(open_context(model, options, threads, kernels=kernels))
        native.attach_thread_pool(context, pool, None)
        drafter = None
        if draft:
            draft_devices = [device for device in devices if name_of(device) == draft.device]
            drafter = stack.enter_context(open_drafter(draft, options, model, context, draft_devices, threads))
            native.attach_thread_pool(drafter.context, pool, None)
        hooks = [hook for hook in (kernels, drafter.kernels if drafter else None) if hook]
        report = _allocation_report(options, log, devices, sum(hook.workspace_bytes for hook in hooks))
        # Callers keep bare pointers, so the garbage collector must not be the one to close them.
        close = atexit.register(stack.pop_all().close)
        return LoadedModel(model, context, options, threads, report, close, drafter, kernels)


@contextmanager
def claim_devices(options: LoadOptions) -> Iterator[list[int]]:
    """Yields the devices that get layers, and holds their nodes until the block ends."""
    if not options.gpu_layers:
        yield []
        return
    with claim(options.rpc) as devices:
        if options.split and len(options.split) != len(devices):
            raise ModelUnavailable("The devices changed while the model was being planned. Try again.")
        yield [device for index, device in enumerate(devices) if not options.split or options.split[index]]


@contextmanager
def open_model(
    options: LoadOptions,
    header: Header,
    devices: Sequence[int] = (),
    *,
    dry: bool = False,
    with_head: bool = False,
    on_progress: Callable[[float], None] | None = None,
) -> Iterator[Model]:
    """Yields the loaded weights, and frees them afterwards. With `dry`, the engine only works out their sizes."""

    def report(fraction: float, _: object) -> bool:
        if on_progress:
            on_progress(fraction)
        return True

    # The engine keeps these pointers, so the arrays must live as long as the model.
    device_list = (ctypes.c_void_p * (len(devices) + 1))(*devices)
    placements = _cpu_placements(options)
    params = llama_cpp.llama_model_default_params()
    params.devices = ctypes.addressof(device_list)
    params.tensor_buft_overrides = ctypes.addressof(placements)
    params.tensor_split = (ctypes.c_float * max(len(devices), llama_cpp.llama_max_devices()))(
        *filter(None, options.split)
    )
    params.kv_overrides = rope.metadata_overrides(header.architecture, options.rope)
    params.n_gpu_layers = options.gpu_layers
    params.use_extra_bufts = options.repack and repack_pays(
        header, engine_features(), has_our_kernels=bool(options.kernels)
    )
    params.load_mode = _load_mode(options, is_repacked=params.use_extra_bufts)
    params.load_mtp = with_head
    params.progress_callback = llama_cpp.llama_progress_callback(report)
    if dry:
        params.no_alloc, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
    with listen() as log:
        model = llama_cpp.llama_model_load_from_file(os.fsencode(options.files.path), params)
    if not model:
        raise_if_out_of_memory(log, "weights")
        raise ollama_format_error(options.files.path, log.reason) or BadModelFile(
            f"The engine can't load {options.files.path} ({log.reason}). The file is corrupt, is not a language model, "
            "or is of a kind that this engine does not know: download it again, or choose another."
        )
    try:
        yield model
    finally:
        llama_cpp.llama_model_free(model)


def _load_mode(options: LoadOptions, *, is_repacked: bool) -> int:
    """Returns whether the engine maps the file, or reads it into memory of its own."""
    if not options.repack:  # the weights are paged. Left to itself, the engine maps nothing beside an integrated GPU.
        return llama_cpp.LLAMA_LOAD_MODE_MMAP
    # A mapped file has small pages, which slow a step that waits on memory. Repacking makes a copy by itself.
    wants_huge_pages = not is_repacked and not options.gpu_layers and has_huge_pages()
    return llama_cpp.LLAMA_LOAD_MODE_NONE if options.pin_experts or wants_huge_pages else llama_cpp.LLAMA_LOAD_MODE_AUTO


@contextmanager
def open_drafter(
    draft: DraftPlan,
    options: LoadOptions,
    model: Model,
    context: Context,
    devices: Sequence[int] = (),
    threads: int = 1,
    *,
    dry: bool = False,
) -> Iterator[LoadedModel]:
    """Yields the draft model or the MTP head, with its own context, for a model that was loaded with `options`."""
    header = read_header(draft.files)
    # A head that reads the model's own KV cache must be laid out like it.
    draft_options = replace(options, files=draft.files, split=(), gpu_layers=ALL_LAYERS if devices else 0)
    draft_options = replace(draft_options, cpu_experts=0, expert_cache=0, cpu_feed_forward=0)
    if not shares_cache(header):
        draft_options = replace(draft_options, context=DRAFT_CONTEXT, batch=_DRAFT_BATCH, kv_cache="f16")
    if not draft.is_head:
        draft_options = replace(draft_options, rope=Rope())
    with ExitStack() as stack:
        if draft.files.weights != options.files.weights:
            model = stack.enter_context(open_model(draft_options, header, devices, dry=dry, with_head=draft.is_head))
        kernels = KernelHook(options.kernels, threads) if options.kernels and not devices and not dry else None
        draft_context = stack.enter_context(
            open_context(model, draft_options, threads, context if draft.is_head else None, kernels)
        )
        yield LoadedModel(model, draft_context, draft_options, threads, Loaded({}, 0), lambda: None, kernels=kernels)


def shares_cache(head: Header) -> bool:
    """Returns whether an MTP head reads the model's own KV cache, as Gemma 4's does."""
    return "nextn.pre_projection.weight" in head.tensors


@contextmanager
def open_context(
    model: Model,
    options: LoadOptions,
    threads: int = 1,
    head_of: Context | None = None,
    kernels: KernelHook | None = None,
) -> Iterator[Context]:
    """Yields a new context of the model. With `head_of`, it is for the MTP head of that context."""
    params = llama_cpp.llama_context_default_params()
    if head_of:
        params.ctx_type, params.ctx_other = llama_cpp.LLAMA_CONTEXT_TYPE_MTP, head_of
    params.n_ctx = padded(options.context)
    params.n_threads = params.n_threads_batch = threads
    params.type_k = params.type_v = _KV_TYPES[options.kv_cache]
    params.kv_unified, params.swa_full = True, False
    params.moe_cache_size = options.expert_cache
    rope.set_on_context(params, options.rope)
    if kernels:
        kernels.attach(params)
    if options.kind == "chat":
        params.n_batch = params.n_ubatch = options.batch
        params.n_seq_max, params.n_outputs_max = options.parallel, max_outputs(options.parallel)
    else:
        _set_for_encoding(params, model, options)
    with listen() as log:
        context = llama_cpp.llama_init_from_model(model, params)
    if not context:
        raise_if_out_of_memory(log, f"context of {options.context} tokens")
        fix = " Raise `expert_cache`, or set it to `off`." if options.expert_cache else ""
        raise ModelUnavailable(f"The engine can't make a context for {options.files.path} ({log.reason}).{fix}")
    try:
        yield context
    finally:
        llama_cpp.llama_free(context)


def _set_for_encoding(params: llama_cpp.llama_context_params, model: Model, options: LoadOptions) -> None:
    """Sets up an embedding or rerank context, whose batch must hold the longest input whole."""
    trained = llama_cpp.llama_model_n_ctx_train(model)
    longest_input = options.context if options.rope != Rope() else min(options.context, trained)
    params.n_batch = params.n_ubatch = padded(longest_input)
    params.n_seq_max = ENCODER_SEQUENCES
    params.embeddings = True
    if options.kind == "rerank":
        params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_RANK
    elif options.pooling:
        params.pooling_type = POOLING_TYPES[options.pooling]


def _cpu_placements(options: LoadOptions) -> ctypes.Array[native.TensorPlacement]:
    """Returns the tensor overrides that keep the first blocks' experts or feed-forward weights on the CPU.

    It returns one override even if that matches nothing. With none, the engine takes several times the compute memory
    on several GPUs, to pipeline a step's batches, although our steps have one batch each.
    """
    kept = {EXPERT_TENSORS: options.cpu_experts, FEED_FORWARD_TENSORS: options.cpu_feed_forward}
    patterns = [rf"blk\.({'|'.join(map(str, range(blocks)))}){tensors}" for tensors, blocks in kept.items() if blocks]
    placements = (native.TensorPlacement * 2)()  # an empty pattern ends the list
    placements[0].pattern = ("|".join(patterns) or "^$").encode()
    placements[0].buffer_type = native.cpu_buffer_type()
    return placements


@contextmanager
def _thread_pool(threads: int) -> Iterator[int]:
    """Yields a pool with llama-server's defaults. Without one, the engine starts its threads for every step."""
    create = native.declare_in_backend("CPU", "ggml_threadpool_new", ctypes.c_void_p, ctypes.c_void_p)
    free = native.declare_in_backend("CPU", "ggml_threadpool_free", None, ctypes.c_void_p)
    pool = create(ctypes.byref(native.thread_pool_defaults(threads)))
    try:
        yield pool
    finally:
        free(pool)


def _allocation_report(options: LoadOptions, log: Transcript, devices: Sequence[int], kernel_bytes: int) -> Loaded:
    """Returns the bytes that the load put on each device, with a notice if a device got no weights."""
    # The log's own "offloaded 33/33 layers" is printed even when every buffer is on the CPU.
    names = list(map(name_of, devices))
    sizes, weights = buffer_sizes(log, names), buffer_sizes(log, names, "model")
    notices = []
    if options.gpu_layers and not (devices and all(name in weights for name in names)):
        idle = ", ".join(name for name in names if name not in weights) or "a GPU"
        message = (
            f"The engine put no weights on {idle}, though it was asked to. `llamaserve doctor` checks the devices."
        )
        notices.append(Notice("gpu_unused", message))
    return Loaded({name: sizes[name] for name in names}, sizes[HOST] + kernel_bytes, tuple(notices))

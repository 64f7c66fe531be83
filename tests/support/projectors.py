"""Tiny projectors with random weights, and pictures to show them."""

import base64
import io
import struct
import zlib

import gguf
import numpy as np
from PIL import Image

from llamaserve.core.pictures import Picture
from llamaserve.core.pixels import as_rgb, open_picture
from tests.support.random_models import WIDTH, write_random_model

INNER, PATCH, SIDE = 32, 4, 32
# By the architecture of the text model: causal in tiles, non-causal, and M-RoPE at the picture's own size.
KINDS = {"llama": "idefics3", "gemma3": "gemma3", "qwen35": "qwen2vl_merger"}
MARKERS = "<fake_token_around_image>", "<global-img>", "\n\n", "<start_of_image>", "<end_of_image>"


def write_seeing_model(folder, architecture):
    """Returns the model's path. Its projector lies beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    write_projector(folder / "mmproj-F32.gguf", KINDS[architecture])
    # A hybrid needs two layers of attention before positions change its logits.
    repeats = 2 if architecture == "qwen35" else 1
    return write_random_model(folder / "model.gguf", architecture, repeats=repeats, markers=MARKERS)


def write_projector(path, kind="gemma3", width=WIDTH, name=None, seed=1):
    out = gguf.GGUFWriter(path, "clip")
    if name:
        out.add_name(name)
    out.add_clip_has_vision_encoder(True)
    out.add_clip_projector_type(kind)
    out.add_vision_projection_dim(width)
    out.add_vision_projector_scale_factor(2)
    out.add_vision_image_size(SIDE)
    out.add_vision_preproc_image_size(2 * SIDE)
    out.add_vision_patch_size(PATCH)
    out.add_vision_embedding_length(INNER)
    out.add_vision_feed_forward_length(2 * INNER)
    out.add_vision_block_count(1)
    out.add_vision_head_count(1)
    out.add_vision_attention_layernorm_eps(1e-6)
    out.add_vision_image_mean([0.5] * 3)
    out.add_vision_image_std([0.5] * 3)
    rng = np.random.default_rng(seed)
    for tensor, shape in _shapes(kind, width).items():
        values = rng.normal(size=shape) * np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else np.ones(shape)
        out.add_tensor(tensor, (values * (not tensor.endswith("bias"))).astype(np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def _shapes(kind, width):
    shapes = {f"v.blk.0.attn_{name}.weight": (INNER, INNER) for name in ("q", "k", "v", "out")}
    shapes |= {f"v.blk.0.attn_{name}.bias": (INNER,) for name in ("q", "k", "v")}
    shapes |= {"v.blk.0.ffn_up.weight": (2 * INNER, INNER), "v.blk.0.ffn_down.weight": (INNER, 2 * INNER)}
    shapes |= {"v.blk.0.ln1.weight": (INNER,), "v.blk.0.ln2.weight": (INNER,)}
    shapes["v.patch_embd.weight"] = patches = (INNER, 3, PATCH, PATCH)
    table = {"v.position_embd.weight": ((SIDE // PATCH) ** 2, INNER)}
    own = {
        "idefics3": table | {"mm.model.fc.weight": (width, 4 * INNER)},
        "gemma3": table | {"mm.input_projection.weight": (INNER, width), "mm.soft_emb_norm.weight": (INNER,)},
        "qwen2vl_merger": {"v.patch_embd.weight.1": patches, "mm.0.weight": (INNER, 4 * INNER), "mm.0.bias": (INNER,)}
        | {"mm.2.weight": (width, INNER), "mm.2.bias": (width,)},
    }
    return shapes | own[kind]


def noise(seed, size=(96, 40)):
    """Blotches, which survive being scaled down."""
    pixels = np.random.default_rng(seed).integers(0, 256, (5, 12, 3), np.uint8)
    return Image.fromarray(pixels).resize(size)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def base64_of(image, kind="PNG", **options):
    return base64.b64encode(file_of(image, kind, **options)).decode()


def data_url(image):
    return f"data:image/png;base64,{base64_of(image)}"


def picture_of(image):
    """As the front hands it to a worker."""
    source = base64_of(image)
    return Picture(source, size=image.size, digest=as_rgb(open_picture(source)).tobytes())


def empty_png(side):
    """In base64: a header that promises a square of this side."""
    data = bytearray(file_of(Image.new("RGB", (1, 1))))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return base64.b64encode(data).decode()

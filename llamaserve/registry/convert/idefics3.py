"""Converts SmolVLM's projector: a SigLIP encoder, and one matrix that maps a square of its patches to a token."""

from collections.abc import Iterator

import gguf

from llamaserve.registry.convert.config import Idefics3Config
from llamaserve.registry.convert.refusals import reading
from llamaserve.registry.convert.safetensors_folder import SafetensorsFolder, Tensor


def add_metadata(out: gguf.GGUFWriter, folder: SafetensorsFolder, config: Idefics3Config) -> None:
    vision = config.vision_config
    out.add_type(gguf.GGUFType.MMPROJ)
    out.add_clip_has_vision_encoder(True)
    out.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    out.add_vision_projection_dim(config.hidden_size)
    out.add_vision_projector_scale_factor(config.scale_factor)
    out.add_vision_image_size(vision.image_size)
    out.add_vision_patch_size(vision.patch_size)
    out.add_vision_embedding_length(vision.hidden_size)
    out.add_vision_feed_forward_length(vision.intermediate_size)
    out.add_vision_block_count(vision.num_hidden_layers)
    out.add_vision_head_count(vision.num_attention_heads)
    out.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    out.add_vision_use_gelu(True)
    with reading("preprocessor_config.json"):
        settings = folder.json("preprocessor_config.json")
        out.add_vision_image_mean([float(value) for value in settings["image_mean"]])
        out.add_vision_image_std([float(value) for value in settings["image_std"]])
        out.add_vision_preproc_image_size(int(settings.get("size", {}).get("longest_edge", vision.image_size)))


def tensors(folder: SafetensorsFolder, config: Idefics3Config) -> Iterator[Tensor]:
    """Yields the projector's tensors, each mapped from its name in Transformers."""
    encoder, vision = "model.vision_model", config.vision_config
    width, inner, patch = vision.hidden_size, vision.intermediate_size, vision.patch_size

    def part(name: str, source: str, shape: tuple[int, ...], exact: bool = False) -> list[Tensor]:
        return folder.weight_and_bias(f"v.{name}", f"{encoder}.{source}", shape, exact=exact)

    table = ((vision.image_size // patch) ** 2, width)
    yield folder.tensor("v.position_embd.weight", f"{encoder}.embeddings.position_embedding.weight", table, exact=True)
    yield from part("patch_embd", "embeddings.patch_embedding", (width, 3, patch, patch), exact=True)
    for layer in range(vision.num_hidden_layers):
        for name, source, shape in (
            ("ln1", "layer_norm1", (width,)),
            *((f"attn_{each}", f"self_attn.{each}_proj", (width, width)) for each in ("q", "k", "v", "out")),
            ("ln2", "layer_norm2", (width,)),
            ("ffn_up", "mlp.fc1", (inner, width)),
            ("ffn_down", "mlp.fc2", (width, inner)),
        ):
            yield from part(f"blk.{layer}.{name}", f"encoder.layers.{layer}.{source}", shape)
    yield from part("post_ln", "post_layernorm", (width,))
    matrix = (config.hidden_size, width * config.scale_factor**2)
    yield folder.tensor("mm.model.fc.weight", "model.connector.modality_projection.proj.weight", matrix)

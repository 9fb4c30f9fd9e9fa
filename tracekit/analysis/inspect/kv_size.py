"""How many bytes of KV cache a token takes, from a model's shape."""

import re
from pathlib import Path

import msgspec

from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath

_SHAPE = re.compile(r"([1-9]\d{0,5})x([1-9]\d{0,5})x([1-9]\d{0,5})")
_VALUE_BYTES = 2  # 16 bits, as engines keep it by default
_HINT = "Give the model's config.json, or LAYERSxKV_HEADSxHEAD_SIZE, such as 32x8x128."


class _Config(msgspec.Struct):
    """What a Hugging Face config.json says of attention."""

    num_hidden_layers: int = 0
    num_attention_heads: int = 0
    num_key_value_heads: int | None = None
    hidden_size: int = 0
    head_dim: int | None = None
    kv_lora_rank: int | None = None
    qk_rope_head_dim: int = 0
    layer_types: list[str] | None = None
    text_config: "_Config | None" = None  # where a model that also reads images keeps the above


def kv_bytes_per_token(shape: StrPath) -> int:
    if found := _SHAPE.fullmatch(str(shape).lower().replace(" ", "")):
        layers, heads, head_size = map(int, found.groups())
        return layers * 2 * heads * head_size * _VALUE_BYTES  # a key and a value
    path = Path(shape) / "config.json" if Path(shape).is_dir() else Path(shape)
    try:
        config = msgspec.json.decode(path.read_text("utf-8-sig"), type=_Config)
    except (OSError, ValueError) as error:
        raise InputError(f"--kv-shape: {shape} cannot be read ({error}). {_HINT}") from None
    if (values := _values_per_token(config.text_config or config)) <= 0:
        raise InputError(f"--kv-shape: {shape} does not give the layers, heads and their size. {_HINT}")
    return values * _VALUE_BYTES


def _values_per_token(config: _Config) -> int:
    # Layers with a sliding window or a recurrent state do not grow with the prompt.
    layers = config.layer_types.count("full_attention") if config.layer_types else config.num_hidden_layers
    if config.kv_lora_rank:  # latent attention keeps one compressed vector for all heads
        return layers * (config.kv_lora_rank + config.qk_rope_head_dim)
    head_size = config.head_dim or config.hidden_size // max(config.num_attention_heads, 1)
    return layers * 2 * (config.num_key_value_heads or config.num_attention_heads) * head_size

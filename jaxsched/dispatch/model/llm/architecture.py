"""The sizes of a transformer that decide how fast it is served, from its Hugging Face config.json."""

import json
import tomllib
from collections import Counter
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from jaxsched.errors import InputError

_CATALOGUE = tomllib.loads(files(__package__).joinpath("models.toml").read_text("utf-8"))
MODELS: dict[str, dict[str, Any]] = {name: model for model in _CATALOGUE["model"] for name in model["names"]}
GATED, UNGATED = _CATALOGUE["gated"], _CATALOGUE["ungated"]  # the values of `model_type` that are understood

Config = Mapping[str, Any]


class Architecture(NamedTuple):
    """Parameters are counted over all layers, without norms, biases and any encoder of images."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int  # 1 under latent attention
    head_width: int  # of a head's key and value together
    kv_width: int  # values that a layer caches for a token
    latent: bool
    window: int  # tokens that each of the `window_layers` attends to
    window_layers: int
    linear_layers: int  # they keep a state of `state_width` values for a request, in place of a cache
    state_width: int
    sparse_tokens: int  # the most that a query attends to, chosen by keys of `index_width`; 0 if it attends to all
    index_width: int
    dense_parameters: int  # those that every token uses
    expert_parameters: int
    expert_share: float  # of the experts, that one token uses
    expert_layers: int
    experts_per_token: int
    head_parameters: int  # of the output layer
    embedding_parameters: int  # 0 if the output layer's are used
    precision: str
    context_tokens: int  # the most of a request's input and output together; 0 if the config does not say

    @property
    def parameters(self) -> int:
        return self.dense_parameters + self.expert_parameters + self.head_parameters + self.embedding_parameters


def _size(config: Config, *names: str, default: int | None = None) -> int:
    """The first of these keys that the config has; families name one size in several ways."""
    value = next((config[name] for name in names if config.get(name) is not None), default)
    least = 1 if default is None else 0
    if not isinstance(value, int) or value < least:
        raise InputError(f"{names[0]} is missing" if value is None else f"{names[0]} cannot be {value!r}")
    return value


def _layer_types(config: Config, layers: int) -> Counter[str]:
    if config.get("layer_types"):
        kinds = Counter(kind.replace("chunked", "sliding") for kind in config["layer_types"])
        for kind in kinds.keys() - {"full_attention", "sliding_attention", "linear_attention"}:
            raise InputError(f"layers of the type {kind!r} are not understood")
        return kinds
    if interval := _size(config, "full_attention_interval", default=0):
        return Counter(linear_attention=layers - layers // interval)
    if not _size(config, "sliding_window", "attention_chunk_size", default=0):
        return Counter()
    if "use_sliding_window" in config:
        full = _size(config, "max_window_layers", default=0) if config["use_sliding_window"] else layers
    else:
        full = layers // _size(config, "sliding_window_pattern", default=layers + 1)
    return Counter(sliding_attention=max(layers - full, 0))


class _Attention(NamedTuple):
    """One layer's."""

    kv_heads: int
    head_width: int
    kv_width: int
    parameters: int


def _grouped_attention(config: Config, hidden: int, heads: int) -> _Attention:
    width = _size(config, "head_dim", default=hidden // heads)
    kv_heads = _size(config, "num_key_value_heads", default=heads)
    matrices = 3 if config.get("attn_output_gate") else 2  # queries, outputs and perhaps a gate
    return _Attention(kv_heads, 2 * width, 2 * kv_heads * width, hidden * width * (matrices * heads + 2 * kv_heads))


def _latent_attention(config: Config, hidden: int, heads: int) -> _Attention:
    rank, rotary = _size(config, "kv_lora_rank"), _size(config, "qk_rope_head_dim")
    plain, value = _size(config, "qk_nope_head_dim"), _size(config, "v_head_dim")
    query_rank, queries = _size(config, "q_lora_rank", default=0), heads * (plain + rotary)
    parameters = query_rank * (hidden + queries) if query_rank else hidden * queries
    parameters += hidden * (rank + rotary) + rank * heads * (plain + value) + heads * value * hidden
    return _Attention(1, plain + rotary + value, rank + rotary, parameters)


def _linear_attention(config: Config, hidden: int) -> tuple[int, int]:
    """The parameters of a gated DeltaNet layer, and the values of its state."""
    key_width = _size(config, "linear_key_head_dim")
    keys = _size(config, "linear_num_key_heads") * key_width
    values = _size(config, "linear_num_value_heads") * _size(config, "linear_value_head_dim")
    return hidden * (2 * keys + 3 * values), key_width * values


def _feed_forward(config: Config, layers: int, hidden: int) -> tuple[int, int, float, int]:
    """The dense parameters, then the last three of `Architecture`'s figures about experts."""
    per_unit = hidden * (3 if config["model_type"] in GATED else 2)
    experts = _size(config, "n_routed_experts", "num_local_experts", "num_experts", default=0)
    if experts < 2:
        return layers * per_unit * _size(config, "intermediate_size"), 0, 0.0, 0
    width = _size(config, "moe_intermediate_size", "intermediate_size")
    shared = _size(config, "shared_expert_intermediate_size", default=0)
    shared += width * _size(config, "n_shared_experts", default=0)
    interval = _size(config, "decoder_sparse_step", "interleave_moe_layer_step", default=1) or 1
    always_dense = _size(config, "first_k_dense_replace", default=0) + len(config.get("mlp_only_layers") or ())
    sparse = (layers - always_dense) // interval
    dense = sparse * (per_unit * shared + hidden * experts)
    if sparse < layers:
        dense += (layers - sparse) * per_unit * _size(config, "intermediate_size_mlp", "intermediate_size")
    return dense, sparse * experts * per_unit * width, _size(config, "num_experts_per_tok") / experts, sparse


def _precision(config: Config) -> str:
    """Of the checkpoint's weights. Servers load 32-bit weights as 16 bits."""
    if not (scheme := config.get("quantization_config")):
        return "bf16"
    method = str(scheme.get("quant_algo") or scheme.get("quant_method")).lower()
    groups: list[Config] = [*(scheme.get("config_groups") or {}).values(), {}]
    weights = groups[0].get("weights") or {}
    bits = weights.get("num_bits") or scheme.get("bits")
    if "fp4" in method or (bits == 4 and weights.get("type") == "float"):
        return "fp4"
    if "fp8" in method or (bits == 8 and weights.get("type") == "float"):
        return "fp8"
    return f"int{bits}" if bits else method  # refused later, unless it is known or the group gives a precision


def _context_tokens(config: Config) -> int:
    """As vLLM derives it. The other ways of scaling positions are already in `max_position_embeddings`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind, tokens = rope.get("rope_type", rope.get("type")), _size(config, "max_position_embeddings", default=0)
    if kind not in ("linear", "dynamic", "yarn") or "gemma3" in config["model_type"]:
        return tokens
    if kind == "yarn":
        tokens = _size(rope, "original_max_position_embeddings", default=tokens)
    return int(tokens * (rope.get("factor") or 1))


def _text_model(config: Config) -> dict[str, Any]:
    """A model that also takes images has its language model's keys in a table of their own."""
    inner = {key: value for key, value in (config.get("text_config") or {}).items() if value is not None}
    return {**config, **inner}


def from_config(given: Config) -> Architecture:
    config = _text_model(given)
    family = config.get("model_type")
    if family not in (*GATED, *UNGATED):
        raise InputError(
            f"the architecture {family!r} is not understood; measure a server and fit its step with jaxsched calibrate"
        )
    config = _CATALOGUE["defaults"].get(family, {}) | config
    layers, hidden, heads = (_size(config, key) for key in ("num_hidden_layers", "hidden_size", "num_attention_heads"))
    latent, kinds = bool(config.get("kv_lora_rank")), _layer_types(config, layers)
    attention = (_latent_attention if latent else _grouped_attention)(config, hidden, heads)
    linear = kinds["linear_attention"]
    linear_parameters, state_width = _linear_attention(config, hidden) if linear else (0, 0)
    dense, expert_parameters, expert_share, expert_layers = _feed_forward(config, layers, hidden)
    head = hidden * _size(config, "vocab_size")
    return Architecture(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=attention.kv_heads,
        head_width=attention.head_width,
        kv_width=attention.kv_width,
        latent=latent,
        window=_size(config, "sliding_window", "attention_chunk_size") if kinds["sliding_attention"] else 0,
        window_layers=kinds["sliding_attention"],
        linear_layers=linear,
        state_width=state_width,
        sparse_tokens=_size(config, "index_topk", default=0),
        index_width=_size(config, "index_head_dim", default=0),
        dense_parameters=dense + (layers - linear) * attention.parameters + linear * linear_parameters,
        expert_parameters=expert_parameters,
        expert_share=expert_share,
        expert_layers=expert_layers,
        experts_per_token=_size(config, "num_experts_per_tok") if expert_layers else 0,
        head_parameters=head,
        embedding_parameters=0 if config.get("tie_word_embeddings") else head,
        precision=_precision(config),
        context_tokens=_context_tokens(config),
    )


@cache
def _known(name: str) -> Architecture:
    return from_config(MODELS[name])


def known_name(model: str) -> str | None:
    """The catalogue's name for `model`, which may be written as on Hugging Face: meta-llama/Llama-3.1-8B-Instruct."""
    name = model.rpartition("/")[2].lower().removeprefix("meta-").removesuffix("-instruct").removesuffix("-it")
    return name if name in MODELS and not Path(model, "config.json").exists() else None


def read_config(model: str) -> dict[str, Any]:
    """What matters of the config.json at that path or in that folder, as a table that a fleet file can hold."""
    path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
    if not path.is_file():
        raise InputError(f"model {model!r} is neither a config.json nor a known name: {', '.join(MODELS)}")
    try:
        given = json.loads(path.read_bytes())
        if not isinstance(given, dict):
            raise InputError("it is not a model's config.json")
        found, config = from_config(given), _text_model(given)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {error}") from error
    lists = {key: config[key] for key in ("layer_types", "mlp_only_layers") if config.get(key)}
    sizes = {key: value for key, value in config.items() if isinstance(value, int) and not key.endswith("_id")}
    names = {"name": str(path.parent), "model_type": config["model_type"]}
    derived = {
        "max_position_embeddings": found.context_tokens,
        "quantization_config": {"quant_method": found.precision},
    }
    return names | sizes | lists | derived


def architecture_of(model: str | Config) -> Architecture:
    """`model` is a known name, the path of a config.json or of its folder, or a config's keys."""
    if not isinstance(model, str):
        return from_config(model)
    return _known(name) if (name := known_name(model)) else from_config(read_config(model))

"""The weight matrices in each layer of a model, by family, from its config.json."""

from dataclasses import dataclass

from nbfinetune.plan.model_config import Config, expert_count, first_of

# What recipes call the experts' matrices that Transformers stacks under these names.
EXPERT_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}
_PLAIN_MLP = ("bert", "bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gptj", "opt", "starcoder2")
_NEMOTRON_LAYERS = {"M": "mamba", "E": "moe", "*": "attention", "-": "mlp"}


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int
    copies: int = 1
    """More than one for experts."""
    in_all_linear: bool = True

    @property
    def size(self) -> int:
        return self.inputs * self.outputs * self.copies

    def is_named(self, names: list[str]) -> bool:
        others = EXPERT_NAMES.get(self.name, ()) if self.copies > 1 else ()
        return any(name in names for name in (self.name, *others))


class Projections:
    def __init__(self, config: Config, hidden: int, layers: int, heads: int) -> None:
        self._config, self._hidden, self._layers, self._heads = config, hidden, layers, heads
        self._kind = config.get("model_type", "")

    def of_model(self) -> list[Linear]:
        """All but the embeddings and the head."""
        found = [linear for number in range(self._layers) for linear in self._layer(number)]
        if width := self._config.get("hidden_size_per_layer_input"):
            found.append(Linear("per_layer_model_projection", self._hidden, self._layers * width))
        return found

    def _layer(self, number: int) -> list[Linear]:
        config, hidden, kind = self._config, self._hidden, self._layer_type(number)
        if self._kind == "nemotron_h":  # a layer is one of these, not two
            if "attention" in kind and kind != "linear_attention":
                return self.attention(number)
            return self._experts() if kind == "moe" else self.mlp() if kind == "mlp" else self._mamba()
        if kind == "linear_attention" and "linear_key_head_dim" in config:
            found = self._delta_rule()
        elif kind == "conv":
            found = [Linear("in_proj", hidden, 3 * hidden), Linear("out_proj", hidden, hidden)]
        else:
            found = self.attention(number)
        if not self._is_sparse(number) or config.get("enable_moe_block"):  # Gemma 4 has both
            double = config.get("use_double_wide_mlp") and self._shares_kv(number)
            found += self.mlp(self.dense_width() * (2 if double else 1))
        if self._is_sparse(number):
            found += self._experts()
        if width := config.get("hidden_size_per_layer_input"):
            found += [
                Linear("per_layer_input_gate", hidden, width),
                Linear("per_layer_projection", width, hidden),
            ]
        return found

    def _layer_type(self, number: int) -> str:
        config = self._config
        if pattern := config.get("hybrid_override_pattern"):
            return _NEMOTRON_LAYERS[pattern[number]]
        if (attending := config.get("full_attn_idxs")) and number not in attending:
            return "conv"
        kinds = first_of(config, "layer_types", "layers_block_type") or []
        return kinds[number] if number < len(kinds) else "attention"

    def _shares_kv(self, number: int) -> bool:
        return number >= self._layers - (self._config.get("num_kv_shared_layers") or 0)

    def _is_sparse(self, number: int) -> bool:
        config = self._config
        return (
            expert_count(config) > 1
            and number >= (first_of(config, "first_k_dense_replace", "num_dense_layers") or 0)
            and number not in (config.get("mlp_only_layers") or ())
            and (number + 1) % (config.get("decoder_sparse_step") or 1) == 0
        )

    def attention(self, number: int) -> list[Linear]:
        """The output's projection comes last."""
        config, hidden = self._config, self._hidden
        width = config.get("head_dim") or hidden // self._heads
        kv_heads, key_is_value = config.get("num_key_value_heads") or self._heads, False
        if self._layer_type(number) == "full_attention":
            width, key_is_value = config.get("global_head_dim") or width, bool(config.get("attention_k_eq_v"))
            kv_heads = (key_is_value and config.get("num_global_key_value_heads")) or kv_heads
        own = {int(key): sizes for key, sizes in (config.get("per_layer_config") or {}).items()}.get(
            number, {}
        )
        width = own.get("head_dim", width)
        q, kv = self._heads * width, own.get("num_key_value_heads", kv_heads) * width
        out = Linear("out_proj" if self._kind.startswith("lfm2") else "o_proj", q, hidden)
        if self._kind in ("phi3", "gpt2", "gpt_neox"):
            return [Linear("qkv_proj" if self._kind == "phi3" else "c_attn", hidden, q + 2 * kv), out]
        gated = "linear_key_head_dim" in config  # Qwen3.5's query brings a gate of its own size
        stored = [] if self._shares_kv(number) else ["k_proj"] if key_is_value else ["k_proj", "v_proj"]
        return [Linear("q_proj", hidden, q * (1 + gated)), *(Linear(n, hidden, kv) for n in stored), out]

    def _delta_rule(self) -> list[Linear]:
        config, hidden, heads = self._config, self._hidden, self._config["linear_num_value_heads"]
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        values = heads * config["linear_value_head_dim"]
        widths = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
        if self._kind == "qwen3_next":
            widths = {"qkvz": 2 * keys + 2 * values, "ba": 2 * heads}
        inward = [Linear(f"in_proj_{name}", hidden, width) for name, width in widths.items()]
        return [*inward, Linear("out_proj", values, hidden)]

    def _mamba(self) -> list[Linear]:
        config, heads = self._config, self._config["mamba_num_heads"]
        inner, states = heads * config["mamba_head_dim"], config["n_groups"] * config["ssm_state_size"]
        return [
            Linear("in_proj", self._hidden, 2 * inner + 2 * states + heads),
            Linear("out_proj", inner, self._hidden, in_all_linear=False),
        ]

    def dense_width(self) -> int:
        config = self._config
        keys = "block_ff_dim", "intermediate_size", "n_inner", "ffn_dim", "hidden_dim"
        width = first_of(config, *keys) or 4 * self._hidden
        if config.get("block_auto_adjust_ff_dim"):
            width = int(2 * width / 3)
            if factor := config.get("block_ffn_dim_multiplier"):
                width = -(-int(factor * width) // config["block_multiple_of"]) * config["block_multiple_of"]
        return width

    def mlp(self, width: int | None = None) -> list[Linear]:
        """The way down comes last."""
        width, hidden = width or self.dense_width(), self._hidden
        if self._kind == "phi3":
            return [Linear("gate_up_proj", hidden, 2 * width), Linear("down_proj", width, hidden)]
        *up, down = (
            ("w1", "w3", "w2") if self._kind.startswith("lfm2") else ("gate_proj", "up_proj", "down_proj")
        )
        plain = self._kind in ("phi", "nemotron_h") or any(name in self._kind for name in _PLAIN_MLP)
        return [*(Linear(name, hidden, width) for name in up[plain:]), Linear(down, width, hidden)]

    def routed(self) -> list[Linear]:
        """The experts' two stacks."""
        count, hidden = expert_count(self._config), self._hidden
        width = self._config.get("moe_intermediate_size") or self.dense_width()
        name, outputs = ("up_proj", width) if self._kind == "nemotron_h" else ("gate_up_proj", 2 * width)
        return [Linear(name, hidden, outputs, count), Linear("down_proj", width, hidden, count)]

    def _experts(self) -> list[Linear]:
        config, routed = self._config, self.routed()
        shared = first_of(config, "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
        shared = shared or (config.get("n_shared_experts") or 0) * routed[1].inputs
        router = Linear("gate", self._hidden, expert_count(config), in_all_linear=False)
        return [router, *routed, *(self.mlp(shared) if shared else [])]

"""A model's sizes, read from its config.json: no weights, and no torch."""

from dataclasses import dataclass
from typing import Any, Self

from nbfinetune.recipe import Recipe

_PLAIN_MLP = ("bert", "bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gptj", "opt", "starcoder2")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def _first(config: dict[str, Any], *keys: str) -> Any:
    return next((config[key] for key in keys if config.get(key)), None)


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int
    copies: int = 1
    """More than one for experts."""

    @property
    def size(self) -> int:
        return self.inputs * self.outputs * self.copies


@dataclass(frozen=True)
class Shape:
    kind: str
    hidden: int
    layers: int
    words: int
    heads: int
    mlp: int
    """The width that a token passes through: of all its experts together."""
    tied: bool
    head_norms: bool
    groups: list[list[Linear]]
    """A layer's linear maps, by the input that they share: Q, K and V; the output; the MLP's two stages."""

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self | None:
        """None if the config does not tell."""
        kind = config.get("model_type", "")
        hidden = _first(config, "hidden_size", "n_embd", "d_model", "dim")
        layers = _first(config, "num_hidden_layers", "n_layer", "n_layers")
        heads = _first(config, "num_attention_heads", "n_head", "n_heads")
        if not all(isinstance(size, int) for size in (hidden, layers, heads, config.get("vocab_size"))):
            return None
        width = config.get("head_dim") or hidden // heads
        q, kv = heads * width, (config.get("num_key_value_heads") or heads) * width
        experts = _first(config, *_EXPERT_COUNTS) or 1
        inner = _first(config, "intermediate_size", "n_inner", "ffn_dim", "hidden_dim") or 4 * hidden
        inner = (experts > 1 and config.get("moe_intermediate_size")) or inner
        if not isinstance(inner, int):
            return None
        qkv = [Linear("q_proj", hidden, q), Linear("k_proj", hidden, kv), Linear("v_proj", hidden, kv)]
        up = [Linear("gate_proj", hidden, inner, experts), Linear("up_proj", hidden, inner, experts)]
        if kind == "phi" or any(name in kind for name in _PLAIN_MLP):
            up = up[1:]
        if kind in ("phi3", "gpt2", "gpt_neox"):
            qkv = [Linear("qkv_proj" if kind == "phi3" else "c_attn", hidden, q + 2 * kv)]
        if kind == "phi3":
            up = [Linear("gate_up_proj", hidden, 2 * inner)]
        groups = [qkv, [Linear("o_proj", q, hidden)], up, [Linear("down_proj", inner, hidden, experts)]]
        tied = config.get("tie_word_embeddings", kind.startswith(("gemma", "gpt2")) or "bert" in kind)
        mlp = inner * (config.get("num_experts_per_tok") or 1)
        return cls(kind, hidden, layers, config["vocab_size"], heads, mlp, tied, kind[:5] == "qwen3", groups)

    @property
    def linears(self) -> list[Linear]:
        return [linear for group in self.groups for linear in group]

    @property
    def layer_size(self) -> int:
        return sum(linear.size for linear in self.linears)

    @property
    def embedding_size(self) -> int:
        return self.words * self.hidden

    @property
    def parameters(self) -> int:
        norms = (2 * self.layers + 1) * self.hidden
        return self.layers * self.layer_size + self.embedding_size * (1 if self.tied else 2) + norms

    def adapted(self, recipe: Recipe) -> list[Linear]:
        """In one layer. If the recipe names them in another family's words, all are counted."""
        if not recipe.lora:
            return []
        names = [name.rpartition(".")[2] for name in recipe.lora.target_modules]
        return [linear for linear in self.linears if linear.name in names] or self.linears

    def trainable(self, recipe: Recipe) -> int:
        if not (lora := recipe.lora):
            return self.parameters
        layer = sum(
            (lora.r * (linear.inputs + linear.outputs) + lora.use_dora * linear.outputs) * linear.copies
            for linear in self.adapted(recipe)
        )
        whole = len({"embed_tokens", "lm_head"} & set(lora.modules_to_save))
        return self.layers * layer + whole * self.embedding_size

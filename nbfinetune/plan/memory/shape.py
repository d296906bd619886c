"""A model's sizes, read from its config.json: no weights, and no torch."""

from dataclasses import dataclass
from typing import Self

from nbfinetune.plan.fast_support import fuses
from nbfinetune.plan.memory.projections import Linear, Projections
from nbfinetune.plan.model_config import Config, expert_count, first_of, towers
from nbfinetune.recipe import Recipe


def _tower_size(config: Config) -> int:
    """Roughly: its layers' attention and MLP."""
    hidden, layers = config.get("hidden_size") or 0, first_of(config, "num_hidden_layers", "depth") or 0
    return layers * hidden * (4 * hidden + 2 * (config.get("intermediate_size") or 4 * hidden))


def _tower_widths(config: Config) -> int:
    hidden, layers = config.get("hidden_size") or 0, first_of(config, "num_hidden_layers", "depth") or 0
    return layers * (10 * hidden + 2 * (config.get("intermediate_size") or 4 * hidden))


def _targeted(linears: list[Linear], recipe: Recipe) -> list[Linear]:
    """If the recipe names them in another family's words, all are counted."""
    if not recipe.lora:
        return []
    names = [name.rpartition(".")[2] for name in recipe.lora.target_modules]
    return [one for one in linears if one.is_named(names)] or [one for one in linears if one.in_all_linear]


@dataclass(frozen=True)
class Shape:
    fuses: bool
    """Whether `fast` has a hand-written decoder for it."""
    family: str
    hidden: int
    layers: int
    vocab_size: int
    heads: int
    mlp: int
    """The width that a token passes through: of all its experts together."""
    experts_per_token: int
    caps_logits: bool
    tied: bool
    head_norms: bool
    groups: list[list[Linear]]
    """A usual layer's maps, by the input that they share: Q, K and V; the output; the MLP's two stages."""
    projections: list[Linear]
    """Of all layers, as they really are."""
    layer_embeddings: int
    towers: int
    tower_widths: int = 0
    """The inputs and outputs of all the vision encoder's projections, roughly."""

    @classmethod
    def of(cls, config: Config) -> Self | None:
        """None if the config does not tell."""
        kind, vocab_size = config.get("model_type", ""), config.get("vocab_size", 0)
        hidden = first_of(config, "hidden_size", "n_embd", "d_model", "dim")
        layers = first_of(config, "num_hidden_layers", "n_layer", "n_layers")
        layers = layers or len(config.get("layers_block_type") or ())
        heads = first_of(config, "num_attention_heads", "n_head", "n_heads")
        sizes = hidden, layers, heads, vocab_size, config.get("intermediate_size") or 1
        if not all(size and isinstance(size, int) for size in sizes):
            return None
        family = Projections(config, hidden, layers, heads)
        *qkv, out = family.attention(0)
        *up, down = family.routed() if expert_count(config) > 1 else family.mlp()
        experts_per_token = first_of(config, "num_experts_per_tok", "top_k_experts") or 1
        tied_by_default = kind.startswith(("gemma", "gpt2", "lfm2")) or "bert" in kind
        return cls(
            fuses=fuses(config),
            family=kind,
            hidden=hidden,
            layers=layers,
            vocab_size=vocab_size,
            heads=heads,
            mlp=down.inputs * experts_per_token,
            experts_per_token=experts_per_token,
            caps_logits=bool(config.get("final_logit_softcapping")),
            tied=config.get("tie_word_embeddings", tied_by_default),
            head_norms=kind.startswith("qwen3"),
            groups=[qkv, [out], up, [down]],
            projections=family.of_model(),
            layer_embeddings=layers * vocab_size * (config.get("hidden_size_per_layer_input") or 0),
            towers=sum(map(_tower_size, towers(config))),
            tower_widths=_tower_widths(config.get("vision_config") or {}),
        )

    @property
    def linears(self) -> list[Linear]:
        return [linear for group in self.groups for linear in group]

    @property
    def gates_experts(self) -> bool:
        return any(linear.name == "gate_up_proj" and linear.copies > 1 for linear in self.groups[2])

    @property
    def layer_size(self) -> int:
        return sum(linear.size for linear in self.linears)

    @property
    def embedding_size(self) -> int:
        return self.vocab_size * self.hidden

    @property
    def parameters(self) -> int:
        norms = (2 * self.layers + 1) * self.hidden
        embeddings = self.embedding_size * (1 if self.tied else 2) + self.layer_embeddings
        return sum(linear.size for linear in self.projections) + embeddings + norms + self.towers

    def adapted(self, recipe: Recipe) -> list[Linear]:
        """In the usual layer."""
        return _targeted(self.linears, recipe)

    def trainable(self, recipe: Recipe) -> int:
        if not (lora := recipe.lora):
            return self.parameters - self.towers
        adapters = sum(
            (lora.r * (linear.inputs + linear.outputs) + lora.use_dora * linear.outputs) * linear.copies
            for linear in _targeted(self.projections, recipe)
        )
        whole = len({"embed_tokens", "lm_head"} & set(lora.modules_to_save))
        return adapters + lora.vision * lora.r * self.tower_widths + whole * self.embedding_size

"""The memory that a rank needs, added up from what each engine keeps. All sizes are bytes.

It is torch's peak allocation. On a GPU the CUDA context comes on top, and on a CPU the libraries.
"""

import math
from dataclasses import dataclass, replace

from nbfinetune.plan.memory.budget import MemoryBudget, room_for_activations
from nbfinetune.plan.memory.kept import kept_numbers
from nbfinetune.plan.memory.projections import Linear
from nbfinetune.plan.memory.sampling import sequence_bytes, sequences_at_once
from nbfinetune.plan.memory.shape import Shape
from nbfinetune.plan.memory.tokens import Tokens
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.tasks import TASKS, has_reference, objective_of

GIB = 2**30
CUDA_CONTEXT = int(0.75 * GIB)  # with the libraries' kernels
HOST_OF_A_GPU_RANK = 3 * GIB  # torch with CUDA, and tensors on their way to the GPU or to a checkpoint
HOST_OF_A_CPU_RANK = int(0.6 * GIB)  # torch, Transformers and PEFT
_WORKSPACES = 2**26  # cuBLAS's, one for the forward and one for the backward pass
_FOUR_BITS = 0.516  # NF4, with its quantised scales
_OWN_KIND_OF_EXPERTS = "dbrx", "jetmoe", "llama4_text"  # not behind Transformers' interface: never quantised
_STATE = {"adafactor": 0, "sgd": 0, "lion_32bit": 4, "lion_8bit": 1}
_TRL_LOGITS = 4096, 32768  # the tokens and vocabulary of which TRL makes logits at once


def state_bytes(recipe: Recipe) -> int:
    """What the optimizer keeps for each trained weight."""
    return _STATE.get(recipe.train.optim, 2 if "8bit" in recipe.train.optim else 8)


@dataclass(frozen=True)
class Setting:
    recipe: Recipe
    shape: Shape
    tokens: Tokens
    task: str
    engine: str
    strategy: str
    precision: str
    ranks: int
    on_gpu: bool
    checkpointing: bool
    teacher: int = 0
    """The parameters of the model to distil from."""

    @property
    def number(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def trainable(self) -> int:
        return self.shape.trainable(self.recipe)


@dataclass(frozen=True)
class Memory:
    weights: int
    training: int
    """Trained weights' gradients, and the optimizer's state."""
    activations: int
    least_activations: int
    """`fast` takes what is free, to be quick, and can do with this."""
    offloaded: int = 0
    """In the host's memory, and no part of the peak."""

    @property
    def peak(self) -> int:
        return self.weights + self.training + self.activations

    @property
    def least(self) -> int:
        return self.weights + self.training + self.least_activations


def memory_of(setting: Setting, free: float) -> Memory:
    """`free` is what a rank's device has free before the run starts."""
    memory = _for_training(setting, free)
    if not setting.tokens.sampled:
        return memory
    # Sampling and training take turns in the same room.
    shape, tokens = setting.shape, setting.tokens
    # Sampling has its own copy of weights that are sharded, or that are trained in 32 bits.
    has_copy = setting.strategy == "fsdp" or (not setting.recipe.lora and setting.number == 2)
    whole = shape.parameters * setting.number * has_copy
    room = _room(setting, free, memory.weights + memory.training + whole)
    count = min(
        sequences_at_once(shape, setting.number, tokens.longest, room, setting.on_gpu), tokens.sampled
    )
    each = sequence_bytes(shape, setting.number, tokens.longest)
    most, least = max(memory.activations, whole + count * each), max(memory.least_activations, whole + each)
    return replace(memory, activations=most, least_activations=least)


def _for_training(setting: Setting, free: float) -> Memory:
    weights, training, offloaded = _model(setting)
    if setting.engine != "fast":
        # For some other families Unsloth pads, or keeps the stock layers.
        lean = setting.engine == "unsloth" and setting.shape.fuses
        activations = _unsloth(setting) if lean else _autograd(setting)
        return Memory(weights, training, activations, activations, offloaded)
    if setting.strategy != "ddp":
        budget = sharded_budget(setting, free)
        return Memory(
            weights, training, _fast(setting, budget), _fast(setting, replace(budget, free=0)), offloaded
        )
    weights += _fast_buffers(setting) if setting.shape.fuses else 0
    if setting.recipe.train.fp8 and setting.on_gpu:  # a copy in 8 bits for each way
        weights += 2 * sum(linear.size for linear in setting.shape.projections if linear.copies == 1)
    # The engine asks before the optimizer has its state.
    room = _room(setting, free, weights + 4 * setting.trainable) - 8 * setting.trainable
    budget = (_fused_budget if setting.shape.fuses else _stock_budget)(setting, room)
    count = _fast_tokens(setting, budget)
    pinned = 1 << (count * budget.stream - 1).bit_length()  # torch pins memory in powers of two
    offloaded = budget.savings(count).offloaded * pinned
    return Memory(
        weights, training, _fast(setting, budget), _fast(setting, replace(budget, free=0)), offloaded
    )


def _room(setting: Setting, free: float, held: int) -> int:
    free, cap = min(free, 2**50), setting.recipe.compute.max_memory
    if setting.on_gpu:
        return room_for_activations(free - CUDA_CONTEXT - held, held, cap, True)
    return room_for_activations(free - HOST_OF_A_CPU_RANK - held, HOST_OF_A_CPU_RANK + held, cap, False)


def _model(setting: Setting) -> tuple[int, int, int]:
    """The weights; the gradients and the optimizer; and what of those is offloaded."""
    recipe, shape, trained = setting.recipe, setting.shape, setting.trainable
    frozen: float = shape.parameters * setting.number if recipe.lora else 4 * shape.towers
    if recipe.load_in_4bit:
        with_experts = setting.engine == "fast" and shape.family not in _OWN_KIND_OF_EXPERTS
        quantised = sum(linear.size for linear in shape.projections if linear.copies == 1 or with_experts)
        frozen -= quantised * (setting.number - _FOUR_BITS)
    if TASKS[setting.task].classifies and not shape.tied and recipe.lora:
        frozen -= shape.embedding_size * setting.number
    if has_reference(setting.task, recipe.train):
        frozen += 4 * trained  # a copy of what is trained
    # Each rank holds all of a teacher.
    teacher = setting.teacher * (_FOUR_BITS * 1.2 if recipe.load_in_4bit else setting.number)
    frozen += teacher * (setting.ranks if setting.strategy == "fsdp" else 1)
    weights, gradients, state = frozen + 4 * trained, 4.0 * trained, float(state_bytes(recipe) * trained)
    if setting.strategy == "ddp":
        copies = recipe.train.optim == "adamw_torch"  # unfused, it copies the gradients as it steps
        return int(weights + _WORKSPACES * setting.on_gpu), int(gradients * (1 + copies) + state), 0
    share, offload = 1 / setting.ranks, recipe.compute.offload and setting.on_gpu
    # The layer at work and the next are whole, and so are the embeddings; each also has a whole gradient.
    gathered = 2 * (shape.layer_size + shape.embedding_size) * (setting.number + 4 * (not recipe.lora))
    if setting.strategy == "fsdp":
        return int(weights * share + gathered), int((gradients + state) * share), 0
    working = frozen + setting.number * trained  # DeepSpeed keeps the fp32 weights with the optimizer
    optimizer = (4 * trained + gradients + state) * share
    if setting.strategy == "zero2":
        kept = (0.0, optimizer) if offload else (optimizer, 0.0)
        return int(working + gathered / 2), int(kept[0]), int(kept[1])
    if offload:
        return gathered, 0, int(working * share + optimizer)
    return int(working * share + gathered), int(optimizer), 0


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _joint_rank(setting: Setting, group: list[Linear]) -> int:
    lora, adapted = setting.recipe.lora, setting.shape.adapted(setting.recipe)
    return _round_up(lora.r * sum(linear in adapted for linear in group), 16) if lora else 0


def _stride(setting: Setting, width: int) -> int:
    """A row of activations, with its spare columns: see train/engines/fast/projections.py."""
    return _round_up(width + max(_joint_rank(setting, group) for group in setting.shape.groups), 64)


def _is_folded(recipe: Recipe) -> bool:
    return bool(recipe.lora and not (recipe.lora.use_dora or recipe.lora.lora_dropout))


def _fast_buffers(setting: Setting) -> int:
    """What folding the adapters into the weights adds to them."""
    if not _is_folded(setting.recipe):
        return 0
    a, b, folded = 0, 0, []
    for group in setting.shape.groups:
        rank, inputs, outputs = _joint_rank(setting, group), group[0].inputs, sum(x.outputs for x in group)
        a, b = a + rank * inputs, b + rank * outputs
        folded.append((outputs + rank) * _round_up(inputs, 64))
    # Each has its gradient. A lies under the weights, unless those are in 4 bits and share one room.
    if setting.recipe.load_in_4bit:
        return setting.number * (2 * (a + b) * setting.shape.layers + max(folded))
    return setting.number * setting.shape.layers * (a + 2 * b + sum(folded) - setting.shape.layer_size)


def fast_layer_bytes(setting: Setting) -> int:
    """What a layer of `fast` keeps of a token: see Layer.forward."""
    shape, lora = setting.shape, setting.recipe.lora
    qkv, q, gated = (sum(x.outputs for x in shape.groups[0]), shape.groups[1][0].inputs, 2 * shape.mlp)
    widths = [shape.hidden, qkv, q, shape.hidden, shape.hidden, gated]
    widths += [(qkv + q) // 2] * shape.head_norms
    widths += [q] * (not setting.on_gpu)  # plain attention keeps its own result
    folded = _is_folded(setting.recipe)
    if not (folded and all(_joint_rank(setting, group) for group in shape.groups[2:])):
        widths.append(shape.mlp)
    thin = sum(_joint_rank(setting, group) for group in shape.groups) * folded
    kept = (shape.hidden + thin + sum(_stride(setting, width) for width in widths)) * setting.number
    if lora and not folded:
        # PEFT's own forward keeps each adapter's input, dropout's mask, and for DoRA two outputs.
        for linear in shape.adapted(setting.recipe):
            kept += linear.inputs * (setting.number + 1) + lora.use_dora * linear.outputs * 6
    return kept + 4 * shape.heads


def _head_is_trained(setting: Setting) -> bool:
    lora = setting.recipe.lora
    return not TASKS[setting.task].classifies and (not lora or "lm_head" in lora.modules_to_save)


def _layer_scratch(setting: Setting) -> int:
    if not _is_folded(setting.recipe):
        return 8 * max(linear.size for linear in setting.shape.linears)
    experts = max((linear.size for linear in setting.shape.linears if linear.copies > 1), default=0)
    return setting.recipe.load_in_4bit * setting.number * experts  # one stack of them, unpacked


def _fused_budget(setting: Setting, room: int) -> MemoryBudget:
    shape, number = setting.shape, setting.number
    return MemoryBudget(
        free=max(room, 0),
        on_gpu=setting.on_gpu,
        layers=shape.layers,
        kept=fast_layer_bytes(setting),
        kept_fixed=2 * shape.layer_size if not setting.recipe.lora and number == 2 else 0,
        stream=shape.hidden * number,
        logits=1 if TASKS[setting.task].classifies else shape.vocab_size * number,
        scratch=_layer_scratch(setting) + 8 * shape.embedding_size * _head_is_trained(setting),
        kept_by_mlp=(_stride(setting, shape.hidden) + _stride(setting, 2 * shape.mlp)) * number,
    )


def _stock_budget(setting: Setting, room: int) -> MemoryBudget:
    kept, lora = autograd_layer_bytes(setting), setting.recipe.lora
    on_kernels = setting.on_gpu and setting.precision == "bf16" and setting.strategy == "ddp"
    if on_kernels and lora and _is_folded(setting.recipe):
        kept = int(kept_numbers(setting.shape, lora.r) * setting.number)
    budget = _fused_budget(setting, room)
    # Adapters on experts are large, and a pass keeps them in 16 bits.
    fixed = 2 * setting.trainable // setting.shape.layers if lora and setting.number == 2 else 0
    logits = budget.logits * (1 + (setting.shape.caps_logits and not on_kernels))
    return replace(budget, kept=kept, kept_fixed=fixed, kept_by_mlp=0, logits=logits)


def sharded_budget(setting: Setting, free: float) -> MemoryBudget:
    """`fast` cannot try a sharded pass again, so it goes by the estimate, and leaves a margin."""
    budget = _stock_budget(setting, int(0.85 * _room(setting, free, sum(_model(setting)[:2]))))
    budget = replace(budget, can_offload=False)
    if setting.shape.fuses:
        return replace(budget, always_recomputes=bool(setting.recipe.train.gradient_checkpointing))
    # The estimate knows other families only roughly, so they take no more than the `trl` engine would.
    return replace(budget, always_recomputes=setting.checkpointing, most_tokens=setting.tokens.batch)


def _fast_tokens(setting: Setting, budget: MemoryBudget) -> int:
    """In its largest pass."""
    tokens = setting.tokens
    longest = tokens.longest * TASKS[setting.task].rows_per_example  # an example is never split
    limit = max(budget.batch_tokens, 1)
    if not tokens.steps:
        return max(min(tokens.step, limit), longest)
    return max(longest, *(math.ceil(step / math.ceil(step / limit)) for step in tokens.steps))


def _fast(setting: Setting, budget: MemoryBudget) -> int:
    shape, tokens, count = setting.shape, setting.tokens, _fast_tokens(setting, budget)
    if (savings := budget.savings(count)).tile:
        return budget.need_with(count, savings)
    again, layer = savings.recomputed, count * budget.kept + budget.kept_fixed
    held = (shape.layers - again) * layer + (again - savings.offloaded + 1) * count * budget.stream
    trained = max(int(count * tokens.trained_share), 1)
    chunk = math.ceil(trained / math.ceil(trained / budget.head_chunk))
    # A trained head is cast to 16 bits, and its gradient is made in 16 bits and summed in 32.
    head = chunk * budget.logits + 8 * shape.embedding_size * _head_is_trained(setting)
    if budget.kept_by_mlp:  # the hand-written backward pass reuses what it can
        return held + max(head, layer * 2 // 5 + _layer_scratch(setting))
    # A token's copies for its experts; and the embeddings for each layer, of which there are several forms.
    copies = shape.gates_experts * shape.experts_per_token * shape.hidden
    copies += 4 * shape.layer_embeddings // shape.vocab_size
    return held + max(head, layer * 2 // 3 + count * copies * setting.number + _layer_scratch(setting))


def autograd_layer_bytes(setting: Setting) -> int:
    """What a stock Transformers layer keeps of a token for its backward pass."""
    shape, lora, number = setting.shape, setting.recipe.lora, setting.number
    q = shape.groups[1][0].inputs
    # The norms' inputs in fp32. Q, K, V and the result, with K and V repeated for each head as under a
    # padding mask, and a row of that mask. The MLP's gate, activation and up.
    kept = 8 * shape.hidden + number * (4 * q + setting.tokens.longest + 3 * shape.mlp) + 4 * shape.heads
    kept += 4 * (sum(x.outputs for x in shape.groups[0]) + q) // 2 * shape.head_norms
    if shape.gates_experts and setting.engine == "fast":  # it keeps only gate and up, and no input
        kept += number * (2 * shape.experts_per_token * (lora.r if lora else 0) - 2 * shape.mlp)
    elif shape.groups[-1][0].copies > 1:  # a token is copied for each of its experts, and so is their result
        clamped = 2 * shape.mlp * (shape.family == "gpt_oss")
        kept += number * (2 * shape.experts_per_token * shape.hidden + clamped)
    # A layer that is trained, or its adapter, keeps its input. Under autocast each has its own copy.
    inputs = shape.adapted(setting.recipe) if lora else shape.linears
    if number == 4 and not (lora and lora.lora_dropout):
        inputs = [group[0] for group in shape.groups if set(group) & set(inputs)]
    kept += number * sum(shape.mlp if linear.name == "down_proj" else linear.inputs for linear in inputs)
    if not lora:
        return kept + 8 * shape.hidden  # trained norms keep what they scale
    each = (
        lora.r * number + x.inputs * bool(lora.lora_dropout) + x.outputs * 6 * lora.use_dora for x in inputs
    )
    return kept + sum(each)


def _autograd(setting: Setting) -> int:
    shape, count, full = setting.shape, setting.tokens.batch, not setting.recipe.lora
    layer = count * autograd_layer_bytes(setting)
    casts = 2 * setting.trainable if setting.number == 2 and setting.strategy == "ddp" else 0  # autocast's
    stream = count * shape.hidden * (4 if full else setting.number)
    held = shape.layers * (stream if setting.checkpointing else layer)
    backward = layer * 1.5 if setting.checkpointing else layer * 0.4
    trained = count * setting.tokens.trained_share
    # On a CPU TRL's loss is plain torch, whose many copies the heap keeps: that figure is a measured one.
    logits = (
        min(trained, _TRL_LOGITS[0]) * min(shape.vocab_size, _TRL_LOGITS[1]) * (6 if setting.on_gpu else 48)
    )
    if not objective_of(setting.task, setting.recipe.train).trl_config:  # whole logits, and their gradient
        logits = 2 * (count + trained) * shape.vocab_size * setting.number
    head = 0 if TASKS[setting.task].classifies else logits + 4 * shape.embedding_size * full
    unpacked = setting.recipe.load_in_4bit * setting.number * max(linear.size for linear in shape.linears)
    return int(held + casts + max(head, backward) + unpacked)


def _unsloth(setting: Setting) -> int:
    """It pads nothing, its fused layers keep about what ours do, and it checkpoints to the host."""
    layer = min(setting.tokens.batch, setting.tokens.step) * fast_layer_bytes(setting)
    return int(layer * (1.4 if setting.checkpointing else setting.shape.layers + 0.4))

"""Models and data small enough to train in a second."""

import json
import random

TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
VOCABULARY = 264


def build_model(model_type="llama", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | changes))


def save_model(folder, model_type="llama", **changes):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    build_model(model_type, **changes).save_pretrained(folder)
    words = ["<|pad|>", "<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=bytewise,
        pad_token="<|pad|>",
        bos_token="<|start|>",
        eos_token="<|end|>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder


def write_chats(path, count=22, seed=0):
    draw = random.Random(seed)
    with path.open("w") as file:
        for _ in range(count):
            messages = []
            for _ in range(draw.randint(1, 2)):
                end = draw.randint(1, 14)
                messages.append({"role": "user", "content": f"Count to {end}, {draw.randint(0, 999)}."})
                messages.append({"role": "assistant", "content": " ".join(map(str, range(1, end + 1)))})
            print(json.dumps({"messages": messages}), file=file)
    return path

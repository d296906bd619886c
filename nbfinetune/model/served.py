"""The code of a registered model. MLflow loads a copy of this file, with its two imports of nbfinetune
replaced by those files' text. So it imports nothing else of nbfinetune.
"""

import json
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from nbfinetune.pictures import from_data_uri, open_image
from nbfinetune.processor import load_processor

MAX_TOKENS = 256
_NOT_OFFERED = ("stream", "frequency_penalty", "presence_penalty")


class BadRequest(ValueError):
    pass


def published_class(config: Any) -> Any:
    """AutoModelForCausalLM leaves out the towers of some models, and refuses others that have them."""
    has_towers = config.get_text_config() is not config and not config.is_encoder_decoder
    if has_towers and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def unpacking(config: Any) -> dict[str, Any]:
    """Options for `from_pretrained`. MXFP4 weights take neither a gradient nor an adapter."""
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") != "mxfp4":
        return {}
    return {"quantization_config": transformers.Mxfp4Config(dequantize=True)}


def fully_unpacked(model: Any) -> Any:
    """Transformers 5.17 unpacks MXFP4 experts to bf16 whatever the dtype, and then saves none of them."""
    if model.config.model_type == "gpt_oss" and not hasattr(model, "hf_quantizer"):
        vars(model).pop("_weight_conversions", None)
        for weight in model.parameters():
            if weight.ndim == 3:
                weight.data = weight.data.to(model.dtype)
    return model


def placement(weights: Path | None) -> dict[str, Any]:
    """Options for `from_pretrained`. On most CPUs 16 bits are many times slower, so fp32 if it fits."""
    if torch.cuda.is_available():
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would make a new plan for each token's length
        return {"dtype": "auto", "device_map": "auto"}
    size = sum(path.stat().st_size for path in weights.glob("*.safetensors")) if weights else 0
    size *= 4 if weights and b"mxfp4" in (weights / "config.json").read_bytes() else 1
    return {"dtype": torch.float32 if 2.5 * size < psutil.virtual_memory().available else torch.bfloat16}


def prompt_tokens(
    tokenizer: Any,
    prompt: str | list[dict[str, Any]],
    tools: Any = None,
    images: Sequence[Any] = (),
    processor: Any = None,
    **variables: Any,
) -> list[int]:
    """A message's content may be a list of parts. `images` are those of its image parts, in their order."""
    if isinstance(prompt, str):
        return tokenizer(prompt)["input_ids"]
    options = {"tools": tools, "add_generation_prompt": True, "tokenize": False, **variables}
    if _wants_parts(tokenizer):
        prompt = [
            turn | {"content": [{"type": "text", "text": turn["content"]}]}
            if isinstance(turn.get("content"), str)
            else turn
            for turn in prompt
        ]
    text = tokenizer.apply_chat_template(prompt, **options)
    if images:
        return list(processor(images=[list(images)], text=[text], add_special_tokens=False)["input_ids"][0])
    return tokenizer(text, add_special_tokens=False)["input_ids"]  # the template has written its own BOS


def _wants_parts(tokenizer: Any) -> bool:
    """Some templates for images leave out a content that is plain text, or fail on it."""
    try:
        return "9041726" not in tokenizer.apply_chat_template(
            [{"role": "user", "content": "9041726"}], tokenize=False
        )
    except Exception:
        return True


def generate(
    model: Any,
    rows: list[list[int]],
    stops: list[int],
    limit: int,
    on_progress: Callable[[int], None] = lambda done: None,
    **options: Any,
) -> list[list[int]]:
    """Each row's new tokens, up to its stop token. Greedy, unless `options` say otherwise."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 10**9
    if (longest := max(map(len, rows), default=0)) > context:
        raise BadRequest(f"A prompt has {longest:,} tokens, and the model takes {context:,}. Shorten it.")
    if not all(rows):
        raise BadRequest("A prompt is empty. Give some text to go on from.")
    budget = 4096 if model.device.type == "cpu" else 32768  # tokens in a batch, which its cache must hold
    waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    pad, answers = stops[0] if stops else 0, {}
    options = {"do_sample": False, "repetition_penalty": 1.0, "use_cache": True} | options
    while waiting:
        width = len(rows[waiting[0]])
        room = min(limit, context + 1 - width)
        size = max(budget // (width + limit), 1) if room == limit else 1
        batch, waiting = waiting[:size], waiting[size:]
        ids = [[pad] * (width - len(rows[index])) + rows[index] for index in batch]
        mask = [[0] * (width - len(rows[index])) + [1] * len(rows[index]) for index in batch]
        generated = model.generate(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=room,
            eos_token_id=stops or None,
            pad_token_id=pad,
            **options,
        )
        for index, tokens in zip(batch, generated[:, width:].tolist(), strict=True):
            answers[index] = tokens[: next((i for i, token in enumerate(tokens) if token in stops), None)]
        on_progress(len(answers))
    return [answers[index] for index in range(len(rows))]


def _plain(value: Any) -> Any:
    """MLflow hands over NumPy's arrays and numbers, and NaN for what was left out."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: plain for key, item in value.items() if (plain := _plain(item)) is not None}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if value != value else value


def with_parsed_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Requests carry a call's arguments as JSON text, which templates would encode a second time."""
    for message in messages:
        message.setdefault("content", "")
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


def images_in(messages: list[dict[str, Any]]) -> list[Any]:
    """Of OpenAI's `image_url` parts, which become the template's. An address is never fetched."""
    images = []
    for message in messages:
        if isinstance(parts := message["content"], str):
            continue
        for place, part in enumerate(parts):
            if part.get("type") == "image_url":
                url = (
                    part["image_url"]["url"]
                    if isinstance(part.get("image_url"), dict)
                    else str(part.get("image_url"))
                )
                try:
                    if not url.startswith("data:"):
                        raise ValueError("give it as a `data:image/...;base64,` address")
                    images.append(open_image(from_data_uri(url)))
                except ValueError as error:
                    raise BadRequest(f"An image cannot be used: {error}.") from None
                parts[place] = {"type": "image"}
            elif part.get("type") != "text":
                raise BadRequest("A content part must have the type `text` or `image_url`.")
        if all(part["type"] == "text" for part in parts):
            message["content"] = "".join(part["text"] for part in parts)
    return images


def _refusal(error: BadRequest) -> Exception:
    """MLflow's servers tell a client the text of their own exceptions only. It stays a ValueError too."""
    from mlflow.exceptions import MlflowException  # `run.chat()` need not wait for this import

    class Refusal(MlflowException, ValueError):
        pass

    return Refusal.invalid_parameter_value(str(error))


class Generator:
    """Answers requests in the form of OpenAI's chat or completions API."""

    def __init__(self, model: Any, tokenizer: Any, facts: dict[str, Any], processor: Any = None) -> None:
        self.model, self.tokenizer, self._facts, self._processor = model, tokenizer, facts, processor
        self._one_at_a_time = threading.Lock()

    def predict(self, requests: Any, params: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        rows = [_plain(params or {}) | _plain(row) for row in requests.to_dict("records")]
        try:
            with self._one_at_a_time:
                return [self._reply(row) for row in rows]
        except BadRequest as error:
            raise _refusal(error) from None

    def _reply(self, request: dict[str, Any]) -> dict[str, Any]:
        if asked := [key for key in _NOT_OFFERED if request.get(key)]:
            raise BadRequest(f"This model does not offer `{asked[0]}`. Leave it out.")
        temperature, limit = float(request.get("temperature", 0)), int(request.get("max_tokens", MAX_TOKENS))
        if temperature < 0 or limit < 1:
            raise BadRequest("temperature must be 0 or more, and max_tokens 1 or more.")
        options: dict[str, Any] = {}
        if temperature:
            options = {"do_sample": True, "temperature": temperature}
            options |= {"top_p": float(request.get("top_p", 1)), "top_k": int(request.get("top_k", 0))}
        chat = "messages" in request
        prompt = with_parsed_calls(request["messages"]) if chat else request["prompt"]
        if (images := images_in(prompt) if chat else []) and not self._processor:
            raise BadRequest("This model was trained on text only. Leave out the images.")
        ids = prompt_tokens(self.tokenizer, prompt, request.get("tools"), images, self._processor)
        if images:
            text = str(self._processor.image_token) * len(images)
            seen = self._processor(images=[images], text=[text], return_tensors="pt").to(
                self.model.device, self.model.dtype
            )
            types = (torch.tensor([ids], device=self.model.device) == self.model.config.image_token_id).long()
            options |= {
                key: types if key.endswith("token_type_ids") else seen[key]
                for key in seen.keys() - {"input_ids", "attention_mask"}
            }
        choices, used = [], 0
        for index in range(int(request.get("n", 1))):
            text, reason, count = self._choice(ids, limit, request.get("stop", []), options)
            said = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
            choices.append({"index": index, **said, "finish_reason": reason})
            used += count
        return {
            "id": uuid.uuid4().hex,
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": self._facts["name"],
            "choices": choices,
            "usage": {"prompt_tokens": len(ids), "completion_tokens": used, "total_tokens": len(ids) + used},
        }

    def _choice(self, ids: list[int], limit: int, ends: list[str], options: Any) -> tuple[str, str, int]:
        last = None

        def has_ended(so_far: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            nonlocal last
            last = int(so_far[0, -1])
            text = self.tokenizer.decode(so_far[0, len(ids) :], skip_special_tokens=True) if ends else ""
            return torch.tensor([any(end and end in text for end in ends)], device=so_far.device)

        stops = self._facts["stops"]
        (tokens,) = generate(self.model, [ids], stops, limit, stopping_criteria=[has_ended], **options)
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        cut = min((text.index(end) for end in ends if end and end in text), default=None)
        return text[:cut], "stop" if last in stops or cut is not None else "length", len(tokens)


class Classifier:
    """Gives each text's likeliest `label`, and its probability as `score`."""

    def __init__(self, model: Any, tokenizer: Any, facts: dict[str, Any]) -> None:
        self.model, self.tokenizer, self._facts = model, tokenizer, facts
        self._one_at_a_time = threading.Lock()

    def predict(self, texts: Any, params: dict[str, Any] | None = None) -> Any:
        import pandas

        found = []
        with self._one_at_a_time, torch.no_grad():
            for text in texts.iloc[:, 0]:
                ids = self.tokenizer(text, truncation=True, max_length=self._facts["max_length"])["input_ids"]
                logits = self.model(input_ids=torch.tensor([ids], device=self.model.device)).logits[0]
                score, label = logits.float().softmax(-1).max(-1)
                found.append((self._facts["labels"][int(label)], float(score)))
        return pandas.DataFrame(found, columns=["label", "score"])


def _load_pyfunc(path: str) -> Generator | Classifier:
    """MLflow's entry point."""
    files, facts = Path(path, "model"), json.loads(Path(path, "served.json").read_bytes())
    trust = {"trust_remote_code": facts["trust_remote_code"]}

    def load(name: str | Path, revision: str | None = None, **options: Any) -> Any:
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, **trust)
        cls = transformers.AutoModelForSequenceClassification if facts["labels"] else published_class(config)
        options |= trust | unpacking(config)
        return fully_unpacked(cls.from_pretrained(name, revision=revision, **options))

    if base := facts["base"]:
        from peft import PeftModel

        if facts["labels"]:
            base |= {"num_labels": len(facts["labels"]), "ignore_mismatched_sizes": True}
        model = PeftModel.from_pretrained(load(**base, **placement(None)), files)
    else:
        model = load(files, **placement(files))
    tokenizer = transformers.AutoTokenizer.from_pretrained(files, **trust)
    if facts["labels"]:
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        return Classifier(model.eval(), tokenizer, facts)
    return Generator(
        model.eval(), tokenizer, facts, load_processor(files, model.config) if facts["sees"] else None
    )

"""A tokenizer whose tokens run across spaces and line ends, and a short way from rows to examples."""

import itertools
import json

import pytest

from nbfinetune.data.preview import preview
from nbfinetune.recipe.freeze import freeze
from nbfinetune.recipe.load import dump_yaml, load_recipe, parse_keys
from tests.data.templates import BOS, EOS, MARKERS, TEMPLATES


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*turns, **more):
    return {"messages": list(turns), **more}


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def save_tokenizer(folder, template=TEMPLATES["simple"], markers=MARKERS):
    """It adds a BOS, and has no pad token of its own."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    merges = [("Ċ", "Ġ"), ("Ċ", "Ċ"), ("Ġ", "Ġ"), ("Ġ", "a"), (">", "Ċ")]  # Ċ is a line end, and Ġ a space
    words = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=EOS)
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(tokenizer)}))
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def frozen(model, tmp_path):
    """Makes a recipe as a run gets it: frozen, written as YAML and read again."""
    numbers = itertools.count()

    def make(source, template=None, top=None, max_length=None, **data):
        keys = {"model": str(model), "data": {"source": source, **data}}
        keys |= {"train": {"max_length": max_length}} if max_length else {}
        if template in TEMPLATES:
            (path := tmp_path / f"{template}.jinja").write_text(TEMPLATES[template])
            template = path
        recipe = load_recipe({**keys, "chat_template": template, **(top or {})})
        recipe = freeze(recipe, tmp_path / f"inputs-{next(numbers)}")
        return load_recipe(parse_keys(dump_yaml(recipe.model_dump(mode="json", exclude_unset=True))))

    return make


class Seen(dict):
    @property
    def texts(self):
        return [example["text"] for example in self["examples"]]

    @property
    def trained(self):
        return [example["trained"] for example in self["examples"]]

    @property
    def answers(self):
        return [span.removesuffix("<|shut|>") for spans in self.trained for span in spans]

    def warned(self, words):
        return any(words in warning for warning in self["warnings"])

    def noted(self, words):
        return any(words in note for note in self["notes"]) and not self.warned(words)


@pytest.fixture
def see(frozen):
    """The preview of a source, made in this process."""

    def look(source, template=None, **keys):
        return Seen(
            preview(frozen(source, template, **keys).model_dump(mode="json", exclude_unset=True), None)
        )

    return look

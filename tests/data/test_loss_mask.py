import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from nbfinetune.data.formats.messages import Conversation, read_turns
from nbfinetune.data.prepare import prepare
from nbfinetune.data.rows import Notes
from nbfinetune.data.store import files as store
from nbfinetune.data.template.chat import ChatWriter
from nbfinetune.data.template.tokens import Encoder
from nbfinetune.errors import InputError
from nbfinetune.recipe.tasks import TASKS
from tests.data.conftest import assistant, chat, save_tokenizer, user
from tests.data.templates import BOS, EOS, MARKERS, TEMPLATES

SYSTEM = {"role": "system", "content": "Answer briefly."}
# What each template makes of an answer, given whether it is the last.
SPANS = {
    "simple": lambda text, last: f"{text}<|shut|>",
    "dated": lambda text, last: f"{text.strip()}<|shut|>",
    "default_system": lambda text, last: f"{text}<|shut|>",
    "no_system": lambda text, last: f"{text}<|shut|>",
    "eos_at_the_end": lambda text, last: f"{text}<|shut|>",
    "no_generation_prompt": lambda text, last: f"{text}<|shut|>",
    "brackets": lambda text, last: f" {text}{EOS}",
    "two_endings": lambda text, last: f"{text}{'<|done|>' if last else '<|shut|>'}",
    "thinks_last": lambda text, last: f"{'<think></think>' if last else ''}{text}<|shut|>",
    "cuts_thoughts": lambda text, last: f"{text}<|shut|>",
}
FRAGMENTS = [
    "assistant",
    "user\n",
    "assistant\n",
    " ",
    "  ",
    "\n",
    "a",
    "7",
    "Привет",
    "日本語",
    "🙂",
    "{{ x }}",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)


@pytest.mark.parametrize("markers", [MARKERS, []], ids=["with its markers", "without them"])
@pytest.mark.parametrize("name", SPANS)
def test_exactly_the_answers_and_their_endings_are_trained(tmp_path, name, markers):
    tokenizer = AutoTokenizer.from_pretrained(save_tokenizer(tmp_path, TEMPLATES[name], markers))
    writer, encoder = ChatWriter(tokenizer, {EOS}, False, Notes()), Encoder(tokenizer, TASKS["chat"])

    @settings(derandomize=True, max_examples=40, deadline=None, database=None)
    @given(st.lists(st.tuples(TEXTS, TEXTS, st.booleans()), min_size=1, max_size=3), st.booleans())
    def check(exchanges, with_system):
        messages, spans = [SYSTEM] if with_system and name != "no_system" else [], []
        for number, (question, answer, repeats_question) in enumerate(exchanges, 1):
            answer += question * repeats_question
            messages += [user(question), assistant(answer)]
            spans.append(SPANS[name](answer, number == len(exchanges)))
        (text,) = writer.write(Conversation(read_turns(messages)))
        (tokens,) = encoder.encode([text])
        assert tokenizer.decode(tokens.ids) == tokenizer.apply_chat_template(messages, tokenize=False)
        assert [text.text[start:end] for start, end in text.spans] == spans
        assert tokenizer.decode([label for label in tokens.labels if label != -100]) == "".join(spans)

    check()


def test_the_prompt_has_the_tokens_that_it_will_have_when_serving(frozen, model, tmp_path):
    prepare(frozen([chat(user("Indent"), assistant("  x"))]), model, tmp_path / "out", 99)
    (row,) = next(store.batches(tmp_path / "out" / "train.arrow")).to_pylist()
    served = AutoTokenizer.from_pretrained(model).apply_chat_template(
        [user("Indent")], add_generation_prompt=True
    )
    prompt = served["input_ids"]
    assert row["input_ids"][: len(prompt)] == prompt
    assert row["labels"][: len(prompt) + 1] == [-100] * len(prompt) + [row["input_ids"][len(prompt)]]


@pytest.mark.parametrize("template", ["dated", "brackets", "plain", "chatml"])
def test_a_conversation_has_one_bos(see, template):
    assert see([chat(user("a"), assistant("b"))], template).texts[0].count(BOS) == 1


def test_a_text_gets_one_bos_and_a_trained_eos_though_eos_is_also_the_pad_token(see):
    seen = see([{"text": "one"}, {"text": f"{BOS}two{EOS}"}])
    assert seen.texts == [f"{BOS}one{EOS}", f"{BOS}two{EOS}"]
    assert all(spans[0].endswith(EOS) for spans in seen.trained)


@pytest.mark.parametrize("switch", [{"weight": 0}, {"train": False}])
def test_a_turn_marked_as_not_to_be_trained_is_seen_but_not_trained(see, switch):
    seen = see([chat(user("a"), assistant("wrong", **switch), user("b"), assistant("right"))])
    assert seen.answers == ["right"]
    assert "wrong" in seen.texts[0]


def test_turns_that_do_not_alternate_are_adapted_not_refused(see):
    seen = see([chat(assistant("hello"), user("a"), user("b"), assistant("c"), user("bye"))], "no_system")
    assert seen.answers == ["hello", "c"]
    assert "a\n\nb" in seen.texts[0]
    assert seen.noted("alternate")


def test_a_template_with_no_ending_gets_eos_after_the_last_answer(see):
    seen = see([chat(user("a"), assistant("b"), user("c"), assistant("d"))], "no_ending")
    assert seen.trained == [[" b", f" d{EOS}"]]
    assert seen.noted("was added")


def test_the_exported_template_keeps_the_variables_of_training(frozen, see, model, tmp_path):
    rows, top = [chat(user("a"), assistant("b"))], {"chat_template_kwargs": {"enable_thinking": False}}
    assert see(rows, "thinks_last", top=top).answers == ["b"]
    prepare(frozen(rows, "thinks_last", top=top), model, tmp_path / "out", 99)
    exported = AutoTokenizer.from_pretrained(tmp_path / "out" / "tokenizer")
    prompt = exported.apply_chat_template([user("a")], add_generation_prompt=True, tokenize=False)
    assert prompt == "<|open|>user\na<|shut|>\n<|open|>assistant\n<think></think>"


def test_a_variable_that_the_template_lacks_is_refused(see):
    with pytest.raises(InputError, match="no variable `enable_thinkng`"):
        see([chat(user("a"), assistant("b"))], top={"chat_template_kwargs": {"enable_thinkng": False}})


def test_a_base_model_is_told_how_to_get_a_template_and_then_ends_with_its_eos(see, tmp_path):
    rows, top = (
        [{"prompt": "a", "completion": "b"}],
        {"model": str(save_tokenizer(tmp_path / "base", None, []))},
    )
    with pytest.raises(InputError, match="chat_template: plain"):
        see(rows, top=top)
    assert see(rows, "plain", top=top).trained == see(rows, "chatml", top=top).trained == [[f"b{EOS}"]]
    assert see(rows, top=top | {"task": "text"}).texts == [f"{BOS}ab{EOS}"]
    foreign = see(rows, "simple", top=top)
    assert foreign.warned("lacks the template's markers <|open|>, <|shut|>")
    assert foreign.warned("will not stop")


def test_a_model_whose_own_template_ends_answers_with_no_token_of_its_own_is_refused(see, tmp_path):
    top = {"model": str(save_tokenizer(tmp_path / "odd", markers=[]))}
    with pytest.raises(InputError, match=r"does not fit its tokenizer.*chat_template: plain"):
        see([{"prompt": "a", "completion": "b"}], top=top)

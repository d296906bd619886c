"""Images as people have them, and the ways in which they can go missing."""

import functools
import io
import json
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas
import pyarrow as pa
import pytest
from datasets import Dataset
from PIL import Image
from pyarrow import parquet

from nbfinetune import InputError, pictures
from nbfinetune.api.preview import Preview
from nbfinetune.data.prepare import prepare
from nbfinetune.data.store.images import ImageStore, digest_of
from nbfinetune.data.store.rows import open_rows
from nbfinetune.pictures import as_data_uri, encoded, open_image
from nbfinetune.processor import load_processor
from tests import seeing
from tests.data.conftest import assistant, chat, save_tokenizer, user, write_lines
from tests.seeing import conversation, picture

IMAGES = [picture(0), picture(1, (96, 32))]
ASKED = "What is it?"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing.save_all_but_weights("qwen3_vl", tmp_path_factory.mktemp("sees"))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "set").mkdir()
    for number, image in enumerate(IMAGES):
        image.save(folder / f"{number}.png")
    return folder


@pytest.fixture
def stored(frozen, model, tmp_path):
    """Each row's tokens, labels and pixels."""

    def read(source, **keys):
        target = tmp_path / f"prepared-{len(list(tmp_path.iterdir()))}"
        prepare(frozen(source, **keys), model, target, 1024)
        rows, store = open_rows(target / "train.arrow", "chat"), ImageStore(target)
        return [
            (
                row["input_ids"].tolist(),
                row["labels"].tolist(),
                [store.open(n).tobytes() for n in row["images"]],
            )
            for row in map(rows.__getitem__, range(len(rows)))
        ]

    return read


def each(make):
    return [make(number, f"{number}.png") for number in range(2)]


def with_part(part, number):
    return [
        user([part, {"type": "text", "text": ASKED}]),
        assistant([{"type": "text", "text": f"A{number}"}]),
    ]


def pair(number, **more):
    return {"question": ASKED, "answer": f"A{number}", **more}


def as_csv(path, rows, **options):
    pandas.DataFrame(rows).to_csv(path, index=False, **options)
    return path


def as_parquet(path, rows):
    parquet.write_table(pa.Table.from_pylist(rows), path)
    return path


def sharegpt(number, name):
    turns = [{"from": "human", "value": f"<image>{ASKED}"}, {"from": "gpt", "value": f"A{number}"}]
    return {"id": number, "image": name, "conversations": turns}


LAYOUTS = {
    "paths in a table": lambda at: {
        "source": as_csv(at / "t.csv", each(lambda n, name: pair(n, File=name)), sep=";"),
        "columns": {"image": "file", "prompt": "question", "completion": "answer"},
    },
    "LLaMA-Factory": lambda at: {
        "source": write_lines(
            at / "t.jsonl",
            each(lambda n, name: chat(user(f"<image>{ASKED}"), assistant(f"A{n}"), images=[name])),
        )
    },
    "TRL's messages": lambda at: {
        "source": Dataset.from_list(
            each(lambda n, _: chat(*with_part({"type": "image"}, n), images=[IMAGES[n]]))
        )
    },
    "TRL's prompt and completion": lambda at: {
        "source": each(
            lambda n, _: {"prompt": [user(ASKED)], "completion": [assistant(f"A{n}")], "image": IMAGES[n]}
        )
    },
    "OpenAI": lambda at: {
        "source": each(
            lambda n, _: chat(
                *with_part({"type": "image_url", "image_url": {"url": as_data_uri(encoded(IMAGES[n]))}}, n)
            )
        )
    },
    "LLaVA": lambda at: {"source": write_lines(at.parent / "t.jsonl", each(sharegpt)), "image_folder": at},
    "Unsloth": lambda at: {"source": each(lambda n, _: chat(*conversation([IMAGES[n], ASKED], f"A{n}")))},
    "a folder with metadata": lambda at: {
        "source": as_csv(at / "metadata.csv", each(lambda n, name: pair(n, file_name=name))).parent
    },
    "parquet": lambda at: {
        "source": as_parquet(
            at / "t.parquet",
            each(
                lambda n, name: chat(
                    *with_part({"type": "image", "text": None}, n),
                    images=[{"bytes": encoded(IMAGES[n]), "path": f"gone/{name}"}],
                )
            ),
        )
    },
    "bytes in a DataFrame": lambda at: {
        "source": pandas.DataFrame(each(lambda n, _: pair(n, image=encoded(IMAGES[n]))))
    },
    "PIL images in a DataFrame": lambda at: {
        "source": pandas.DataFrame(each(lambda n, _: pair(n, image=IMAGES[n])))
    },
    "a formatting function": lambda at: {
        "source": Dataset.from_list(each(lambda n, _: {"n": n, "scan": IMAGES[n]})),
        "formatting_func": lambda row: chat(*conversation([row["scan"], ASKED], f"A{row['n']}")),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_processors_tokens_and_trains_only_the_answer(layout, folder, stored, model):
    processor, expected = load_processor(model), []
    for number, image in enumerate(IMAGES):
        text = processor.tokenizer.apply_chat_template(with_part({"type": "image"}, number), tokenize=False)
        ids = processor(images=[image], text=[text.rstrip()], add_special_tokens=False)["input_ids"][0]
        expected.append((list(ids), [-100] * (len(ids) - 3) + list(ids[-3:]), [image.tobytes()]))
    found = stored(**LAYOUTS[layout](folder))
    size = [len(ids) for ids, _, _ in expected]
    assert [
        (ids[:n], labels[:n], seen) for (ids, labels, seen), n in zip(found, size, strict=True)
    ] == expected


def test_a_folder_for_each_class_and_its_test_split(tmp_path, see):
    for number, place in enumerate(["train/cat", "train/dog", "train/dog", "test/cat", "test/dog"]):
        (folder := tmp_path / "pets" / place).mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / f"{number}.JPG")
    seen = see(tmp_path / "pets", eval="test")
    assert seen.trained == [[f"{name}<|im_end|>"] for name in ("cat", "dog", "dog")]
    assert (seen["eval_rows"], seen["images"]) == (2, 5) and "What is in this image?" in seen.texts[0]


def test_rows_with_several_images_and_with_none_mix_whichever_comes_first(folder, see):
    rows = [pair(0), pair(1, images=["0.png", "1.png"]), pair(2, images=[]), pair(3, images="1.png")]
    examples = see(write_lines(folder / "t.jsonl", rows))["examples"]
    sizes = [[image["size"] for image in example.get("images", [])] for example in examples]
    assert sizes == [[], [[64, 64], [96, 32]], [], [[96, 32]]]


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_images_come_out_as_a_person_sees_them():
    upright = picture(0, (60, 30))
    (exif := Image.Exif())[0x0112] = 6
    clear = Image.new("P", (4, 4))
    clear.putpalette([0, 0, 0])
    ramp = np.linspace(0, 65535, 64).astype(np.uint16).reshape(8, 8)
    white = Image.new("RGB", (4, 4), "white")
    for content, expected in [
        (saved(upright.rotate(90, expand=True), "PNG", exif=exif), upright),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG"), white),
        (saved(Image.new("LA", (4, 4), (0, 0)), "PNG"), white),
        (saved(clear, "GIF", transparency=0), white),
        (saved(upright.quantize(), "PNG"), upright),
        (saved(upright.convert("CMYK"), "TIFF"), upright),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), Image.new("RGB", (8, 8), "red")),
        (saved(Image.fromarray(ramp), "PNG"), Image.fromarray((ramp / 257).astype(np.uint8)).convert("RGB")),
    ]:
        for given in (content, encoded(Image.open(io.BytesIO(content)))):
            np.testing.assert_allclose(np.asarray(open_image(given), int), np.asarray(expected, int), atol=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": "gone.png"}, r"gone\.png cannot be used: there is no such file.*image_folder"),
        ({"image": "half.png"}, r"half\.png cannot be used: it is damaged"),
        ({"image": "t.jsonl"}, "not an image in a known format"),
        ({"image": "huge.png"}, "has over 10,000 pixels"),
        ({"image": "thin.png"}, "cannot take an image of 600 x 2"),
        ({"image": "http://127.0.0.1:9/a.png?key=secret"}, r"a\.png cannot be used: .*fetch_images: true"),
        ({"question": "<image> and <image>"}, "more places for images than the row has"),
        ({"question": "<image>", "image": ["0.png", "1.png"]}, "2 images, but its text places only 1"),
        ({"question": "<image> and this?", "image": None}, "more places for images than the row has"),
        ({"answer": "<image>"}, "in a turn that is not the user's"),
    ],
)
def test_a_row_whose_image_cannot_be_used_is_a_bad_row(folder, see, monkeypatch, changes, message):
    monkeypatch.setattr(pictures, "MOST_PIXELS", 10_000)
    (folder / "half.png").write_bytes((folder / "0.png").read_bytes()[:-60])
    picture(0, (200, 200)).save(folder / "huge.png")
    picture(0, (600, 2)).save(folder / "thin.png")
    path = write_lines(folder / "t.jsonl", [pair(0, image="0.png"), pair(1, image="1.png") | changes])
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        see(path)
    assert see(path, on_bad_rows="skip").trained == [["A0<|im_end|>"]]


def test_a_processor_that_needs_torchvision_names_the_fix(stored, monkeypatch):
    """As with Transformers 5.17, whose own message for Gemma 4 names neither the cause nor the fix."""

    def without_torchvision(_):
        raise ModuleNotFoundError("Could not import module 'Gemma4Processor'.")

    monkeypatch.setattr("nbfinetune.processor.load_processor", without_torchvision)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(InputError, match="Upgrade Transformers, or install torchvision") as error:
        stored([{"image": IMAGES[0], "prompt": ASKED, "completion": "A cat."}])
    assert "Gemma4Processor" in str(error.value)


def test_addresses_are_fetched_only_if_the_recipe_allows_it(folder, stored):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        rows = each(lambda n, name: pair(n, image=f"http://127.0.0.1:{server.server_port}/{name}"))
        with pytest.raises(InputError, match="fetch_images"):
            stored(rows)
        assert asked == []
        assert [seen for _, _, seen in stored(rows, fetch_images=True)] == [[i.tobytes()] for i in IMAGES]
        server.shutdown()


def test_images_that_would_not_reach_the_model_are_refused(folder, see, tmp_path):
    table = as_csv(folder / "t.csv", each(lambda n, name: pair(n, scan=name)))
    with pytest.raises(InputError, match=r"image: scan"):
        see(table)
    with pytest.raises(InputError, match="has no column 'scna'"):
        see(table, columns={"image": "scna"}, ignore=["scan"])
    assert see(table, ignore=["scan"])["images"] == 0
    with pytest.raises(InputError, match="reads only text"):
        see(table, columns={"image": "scan"}, top={"model": str(save_tokenizer(tmp_path / "blind"))})
    with pytest.raises(InputError, match="template would drop its images"):
        (tmp_path / "own.jinja").write_text(seeing.template_of("qwen3_vl").replace("<|image_pad|>", ""))
        see(table, tmp_path / "own.jinja", columns={"image": "scan"})


def test_a_cut_never_takes_an_images_tokens(see):
    rows = [chat(*conversation([picture(n), "?"], "A long answer. " * 3)) for n in range(10)]
    rows.append(chat(*conversation("?", "Yes.", ["And this?", picture(0, (320, 320))], "No.")))
    seen = see(rows, max_length=60)
    for example in seen["examples"]:
        wanted = sum(image["tokens"] for image in example.get("images", []))
        assert example["text"].count("<|image_pad|>") == wanted
    assert len(seen["examples"]) == 10 and seen["truncated"] >= 10


def test_an_image_is_stored_once_and_a_changed_one_is_prepared_anew(folder, frozen, model, tmp_path):
    recipe = frozen(write_lines(folder / "t.jsonl", [pair(n, image="0.png") for n in range(3)]))
    for number in range(2):
        picture(number).save(folder / "0.png")
        prepare(recipe, model, target := tmp_path / f"run-{number}", 1024)
        assert [path.name for path in (target / "images").iterdir()] == [
            digest_of((folder / "0.png").read_bytes())
        ]


def test_rows_are_held_out_by_their_image(frozen, model, tmp_path):
    rows = [{"image": picture(n // 3), "question": f"Q{n % 3}", "answer": "A"} for n in range(30)]
    prepare(frozen(rows, eval=6), model, tmp_path / "data", 1024)
    train, held = (open_rows(tmp_path / f"data/{name}.arrow", "chat") for name in ("train", "eval"))
    train, held = ({part[n]["images"][0] for n in range(len(part))} for part in (train, held))
    assert (len(train), len(held), train & held) == (8, 2, set())


def test_the_preview_shows_what_max_pixels_leaves_and_costs(see):
    seen = see([pair(0, image=picture(0, (640, 320)))], max_pixels=128 * 64)
    (image,) = seen["examples"][0]["images"]
    assert (image["size"], image["seen_at"], image["tokens"]) == ([640, 320], [128, 64], 8)
    preview = Preview(**json.loads(json.dumps(seen)))
    assert "Image of 640 x 320, seen at 128 x 64: 8 tokens" in str(preview)
    assert image["thumbnail"] in preview._repr_html_()

"""Images from the panel to a served model, in JupyterLab."""

import shutil

import pytest
from playwright.sync_api import expect

from nbfinetune import InputError, Run
from tests.seeing import picture
from tests.training import cli, start

pytestmark = pytest.mark.slow
ASKED = "What is in this image?"


def test_a_zip_of_images_is_uploaded_previewed_trained_and_chatted_about(lab, tmp_path, model_of):
    for number in range(6):
        (folder := tmp_path / "pets" / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / f"{number}.png")
    archive = shutil.make_archive(tmp_path / "upload", "zip", tmp_path, "pets")
    photo = tmp_path / "pets/cat/0.png"
    recipe = {"model": str(model_of("qwen3_5")), "train": {"max_steps": 2}, "compute": {"gpus": 0}}
    recipe["samples"] = {"prompts": [ASKED], "images": [str(photo)], "max_new_tokens": 4}
    lab.open(
        f"%load_ext nbfinetune\nimport nbfinetune\nnbfinetune.Panel({recipe!r})",
        "nbfinetune.Chat(run, max_new_tokens=4)",
    )
    lab.run(0)
    lab.field("Run name").fill("pets")
    lab.button("Data and columns").click()
    lab.page.locator(".nbf-upload input").set_input_files(archive)
    expect(lab.field("Dataset")).to_have_value("upload/pets")
    lab.button("Preview data").click()
    expect(lab.page.locator(".nbf-preview")).to_contain_text("Image of 64 x 64: 4 tokens")
    expect(lab.page.locator(".nbf-preview img").first).to_have_js_property("naturalWidth", 64)
    lab.button("Start").click()
    expect(lab.page.locator(".nbf-state").last).to_have_text("finished")
    expect(lab.page.locator(".nbf-samples th").last).to_have_text("At step 2")
    expect(lab.page.locator(".nbf-samples img")).to_have_js_property("naturalWidth", 64)
    sampled = lab.page.locator(".nbf-samples tbody td").all_text_contents()

    lab.run(1)
    lab.page.locator(".nbf-chat input[type=file]").set_input_files(archive)
    expect(lab.page.locator(".nbf-chat")).to_contain_text("upload.zip cannot be used")
    lab.page.locator(".nbf-chat input[type=file]").set_input_files(photo)
    expect(lab.page.locator(".nbf-chat img")).to_be_visible()
    lab.page.get_by_label("Message", exact=True).fill(ASKED)
    lab.page.keyboard.press("Enter")
    expect(lab.page.locator(".nbf-turn p")).to_have_text(sampled)
    expect(lab.page.locator(".nbf-turn img")).to_be_visible()
    assert Run("pets").status == "finished" and lab.console_errors == []


def test_the_served_model_answers_about_images_as_the_run_does(tmp_path, model_of):
    images = [picture(0, (320, 160)), picture(1, (160, 320))]
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
    (table := tmp_path / "t.csv").write_text(f"image,question,answer\n0.png,{ASKED},cat\n1.png,{ASKED},dog\n")
    run = start(
        model_of("qwen3_vl"),
        table,
        data__max_pixels=64 * 128,
        train__max_steps=40,
        lora__modules_to_save=["lm_head"],
    ).wait()
    assert [answer.tuned for answer in run.chat([ASKED] * 2, images=images, max_new_tokens=6)] == [
        "cat",
        "dog",
    ]
    said = cli("chat", run.name, ASKED, "--image", tmp_path / "1.png", "--max-new-tokens", 6)
    assert said.stdout.endswith("tuned: dog\n"), said.stderr
    with pytest.raises(InputError, match=r"cannot use gone\.png"):
        run.chat(ASKED, images="gone.png")
    with run.serve() as server:
        assert [server.chat(ASKED, images=image, max_tokens=6) for image in images] == ["cat", "dog"]
        assert isinstance(server.chat("And with no image?", max_tokens=2), str)
        part = {"type": "image_url", "image_url": {"url": server.url}}
        with pytest.raises(InputError, match="give it as a `data:"):
            server.chat([{"role": "user", "content": [part]}])

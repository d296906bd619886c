"""LoftQ rounds the base weights, and starts the adapter as what the rounding lost.

The adapter then belongs to those rounded weights and to no others. So they are stored in the run, and
training, resuming and merging all treat them as its base model.
"""

from peft import LoftQConfig
from transformers import set_seed

from nbfinetune.model.loading import load_base, with_new_adapter
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Recipe
from nbfinetune.runs.files import whole_folder
from nbfinetune.runs.folder import RunFolder


def write_loftq_start(folder: RunFolder, recipe: Recipe, plan: Plan) -> None:
    assert recipe.lora
    set_seed(recipe.train.seed)
    base = load_base(plan.base_dir(folder), recipe, plan, is_new_run=True, dtype="auto")
    loftq = LoftQConfig(**recipe.lora.loftq_config.model_dump())
    model = with_new_adapter(base, recipe.lora, plan, loftq_config=loftq)
    for module in model.modules():
        # PEFT fits B A to the rounding error and then scales it, which is right only where the scale is 1.
        if "default" in getattr(module, "lora_B", {}):
            module.lora_B["default"].weight.data /= module.scaling["default"]
    # Left as `loftq`, PEFT would round the weights again each time the adapter is loaded.
    model.peft_config["default"].init_lora_weights = True
    model.peft_config["default"].loftq_config = {}
    with whole_folder(folder.first_adapter) as draft:
        model.save_pretrained(draft)
    with whole_folder(folder.base) as draft:
        model.unload().save_pretrained(draft)

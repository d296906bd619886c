"""From a recipe, the hardware and a model's config to a Plan. Nothing here imports torch."""

"""The notebook's front end: the `%%finetune` magic, the panel and the live view."""

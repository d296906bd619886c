"""The `%%finetune` magic."""

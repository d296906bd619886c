"""Training with the model, or its optimizer, spread over the ranks: FSDP2 and DeepSpeed's ZeRO."""

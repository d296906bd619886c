"""All memory arithmetic: what a rank needs, whether it fits, and how `fast` spends what is free."""

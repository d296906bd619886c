"""The `fast` engine's step: a decoder's forward and backward passes, written out by hand.

It reads the weights of the stock Transformers and PEFT model and leaves gradients in its parameters, so
optimizers, checkpoints and exports see nothing unusual. docs/performance.md says why it is quick.
"""

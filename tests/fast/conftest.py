import os

import torch

# With no GPU, Triton's interpreter runs the same kernels. It must be chosen before they are defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

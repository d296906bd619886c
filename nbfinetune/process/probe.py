"""For `doctor`: whether torch can really compute on a GPU."""

import torch


def torch_facts() -> dict[str, str | None]:
    cuda, rocm = torch.version.cuda, torch.version.hip
    built_for, trouble = f"ROCm {rocm}" if rocm else f"CUDA {cuda}" if cuda else None, None
    try:
        if built_for:  # is_available() is true also for a GPU that this build has no kernels for
            (torch.ones(1, device="cuda") + 1).item()
    except RuntimeError as error:
        trouble = str(error).partition("\n")[0]
    return {"built_for": built_for, "trouble": trouble}

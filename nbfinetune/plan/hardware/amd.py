"""AMD GPUs, read from the files of the kernel's amdgpu driver. No ROCm library is loaded."""

import functools
import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")
_FIRST_WITH_BF16 = 90008  # gfx908, the MI100
_WITHOUT_BF16 = range(90012, 90013), range(100000, 110000)  # Renoir; RDNA 1 and 2


@dataclass(frozen=True)
class AmdCard:
    ordinal: int
    """Its place in ROCR_VISIBLE_DEVICES' numbering."""
    uuid: str
    target: int
    """Its instruction set: 90402 is gfx942."""
    device: Path

    @property
    def name(self) -> str:
        major, minor, step = self.target // 10000, self.target // 100 % 100, self.target % 100
        return _text(self.device / "product_name") or f"AMD gfx{major}{minor:x}{step:x}"

    @property
    def has_bf16(self) -> bool:
        return self.target >= _FIRST_WITH_BF16 and not any(self.target in span for span in _WITHOUT_BF16)

    def memory(self) -> tuple[int, int]:
        """Bytes in use, and in all."""
        used, total = (_text(self.device / f"mem_info_vram_{which}") for which in ("used", "total"))
        return int(used or 0), int(total or 0)

    def utilization(self) -> int | None:
        busy = _text(self.device / "gpu_busy_percent")
        return int(busy) if busy else None


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _can_open(path: Path) -> bool:
    # A cgroup, which is how Slurm hides other jobs' GPUs, shows only when the device is opened.
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError:
        return False
    return True


def _chosen(cards: list[AmdCard], words: str | None) -> list[AmdCard]:
    if words is None:
        return cards
    known = {str(place): card for place, card in enumerate(cards)} | {card.uuid: card for card in cards}
    chosen = []
    for word in words.split(","):
        if word.strip() not in known:
            break
        chosen.append(known[word.strip()])
    return chosen


def visible_cards() -> list[AmdCard]:
    """Those that ROCR_VISIBLE_DEVICES, and then HIP_ or CUDA_VISIBLE_DEVICES, leave to this process."""
    cards: list[AmdCard] = []
    nodes = (ROOT / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
    for node in sorted(nodes, key=lambda path: int(path.name)):
        facts = {key: int(value) for key, value in re.findall(r"(\w+) (\d+)", _text(node / "properties"))}
        render = f"renderD{facts.get('drm_render_minor')}"
        if facts.get("simd_count") and _can_open(ROOT / "dev/dri" / render):
            uuid = f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else render
            device = ROOT / "sys/class/drm" / render / "device"
            cards.append(AmdCard(len(cards), uuid, facts.get("gfx_target_version", 0), device))
    outer = os.environ.get("ROCR_VISIBLE_DEVICES")
    inner = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    # Slurm puts one list in both, and means it once.
    return _chosen(_chosen(cards, outer), None if inner == outer else inner)


@functools.cache
def torch_has_rocm() -> bool:
    spec = importlib.util.find_spec("torch")
    version = _text(Path(spec.origin).with_name("version.py")) if spec and spec.origin else ""
    return bool(re.search(r"^hip\b.*= *['\"]", version, re.MULTILINE))

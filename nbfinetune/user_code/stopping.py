"""How ranks agree to stop, when their process group is the user's and not ours to use."""

from torch.distributed import Store

from nbfinetune.runs.folder import Attempt
from nbfinetune.runs.inside import rank, world_size


class Stopped(BaseException):
    """Unwinds the user's code, which must not go on to publish a model that is half trained."""


class Stopping:
    def __init__(self, attempt: Attempt, store: Store) -> None:
        self._attempt, self._store = attempt, store
        self._asked = 0
        self._heeds_slurm = True

    def began_again(self) -> bool:
        """Says that training has gone back to step 0. Returns whether an earlier attempt's is being repeated.

        Such a job is left to its time limit, or it would requeue itself for ever.
        """
        self._heeds_slurm = self._attempt.number == 1
        return not self._heeds_slurm

    def is_wanted(self) -> bool:
        """Every rank asks equally often, and gets rank 0's answer."""
        self._asked += 1
        key = f"stop/{self._asked}"
        if rank() == 0:
            attempt = self._attempt
            asked = attempt.asked_to_end() if self._heeds_slurm else attempt.stop_request.exists()
            self._store.set(key, str(int(asked)))
        wanted = self._store.get(key) == b"1"
        if self._store.add(f"{key}/read", 1) == world_size():
            self._store.delete_key(key)
            self._store.delete_key(f"{key}/read")
        return wanted

"""Starts and stops an attempt from this machine: here, in a container, or as a Slurm job."""

import os
import shutil
import time
import uuid

from nbfinetune.errors import InputError
from nbfinetune.launch import slurm
from nbfinetune.launch.checks import check_machine
from nbfinetune.launch.script import launch_script, supervisor_command, write_environment
from nbfinetune.launch.team import Team
from nbfinetune.plan.fingerprint import check_model_unchanged
from nbfinetune.plan.hardware.placement import Placement
from nbfinetune.plan.moving import placement_to_resume
from nbfinetune.plan.plan import Plan
from nbfinetune.recipe import Compute
from nbfinetune.runs.disk import check_room
from nbfinetune.runs.files import hold_lock, write_json, write_text
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.status import request_stop
from nbfinetune.supervisor.processes import module_command, start_detached


def start_attempt(
    folder: RunFolder,
    number: int,
    placement: Placement,
    moved: Compute | None = None,
    team: Team | None = None,
) -> None:
    """The attempt's folder appears with its lock already held, so it never looks dead while it starts."""
    attempt, asked = folder.attempt(number), folder.asked()
    compute = moved or asked.compute
    asked = asked.model_copy(update={"compute": compute})
    draft = Attempt(attempt.path.with_name(f".{uuid.uuid4().hex}"))
    draft.path.mkdir(parents=True)
    lock = hold_lock(draft.alive)
    try:
        device = "cuda" if placement.on_gpu else "cpu"
        start = {"time": time.time(), "device": device, "world_size": placement.ranks}
        write_json(draft.start, start | ({"team": team.name} if team else {}))
        if moved:
            write_json(draft.compute, moved.model_dump(mode="json", exclude_unset=True))
        write_environment(compute, draft)
        if compute.slurm is not None or compute.container:
            command = module_command("nbfinetune.launch.submit", folder.path, number)
        elif compute.setup or compute.env:
            write_text(draft.script, launch_script(asked, folder, number))
            command = ["bash", str(attempt.script)]
        else:
            command = supervisor_command(folder, number)
        try:
            draft.path.rename(attempt.path)
        except OSError:
            shutil.rmtree(draft.path)
            raise InputError(f"The run {folder.name} has just been resumed from elsewhere.") from None
        folder.publish()
        if team:
            team.join(folder, attempt, lock)
        else:
            start_detached(command, attempt.log("supervisor"), keep=[lock])
    finally:
        os.close(lock)


def resume_attempt(
    folder: RunFolder, number: int, moved: Compute | None = None, team: Team | None = None
) -> None:
    check_room(folder.path)
    if (plan := Plan.read(folder)) and not folder.base.is_dir():
        check_model_unchanged(plan)
    asked = folder.asked().model_copy(update={"compute": moved} if moved else {})
    placement = placement_to_resume(folder, asked.compute)
    check_machine(asked, folder)
    start_attempt(folder, number, placement, moved, team)


def stop_attempt(folder: RunFolder, force: bool) -> None:
    attempt = folder.attempts()[-1]
    request_stop(attempt, force)
    slurm.cancel_unless_training(attempt, force)

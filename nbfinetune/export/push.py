"""Uploads a run's result to the Hugging Face Hub."""

import tempfile
from pathlib import Path

from huggingface_hub import HfApi, errors, get_token

from nbfinetune.errors import InputError, RunError
from nbfinetune.export.merge import check_adapter_stands_alone, link_adapter, merged_folder
from nbfinetune.model.result import Result
from nbfinetune.progress import progress

# An earlier push's, which Transformers might load in place of the new ones.
_REPLACED = ["model*.safetensors", "model.safetensors.index.json", "adapter_*", "config.json"]


def push(run: str, repo: str, private: bool, adapter: bool, checkpoint: int | str | None) -> str:
    result, hub = Result.open(run, checkpoint), HfApi()
    if adapter:
        check_adapter_stands_alone(result)
    if not get_token():
        raise InputError("To push, log in with `hf auth login`, or set HF_TOKEN to a token that may write.")
    try:
        url = hub.create_repo(repo, private=private, exist_ok=True)
        if private and not hub.model_info(url.repo_id).private:
            raise InputError(
                f"{url.repo_id} exists and is public. To publish there, say so: `private=False`, or --public."
            )
        with tempfile.TemporaryDirectory(dir=result.folder.exports) as scratch:
            if adapter:
                link_adapter(result, Path(scratch))
            files = Path(scratch) if adapter else merged_folder(result)
            progress(f"Uploading to {url}.")
            message = f"Add step {result.step} of {result.folder.name}"
            hub.upload_folder(
                repo_id=url.repo_id, folder_path=files, commit_message=message, delete_patterns=_REPLACED
            )
    except errors.HfHubHTTPError as error:
        if getattr(error.response, "status_code", None) in (401, 403):
            raise InputError(
                f"The hub does not let this token write to {repo}. Check the owner's name, and log in with "
                "`hf auth login`, or set HF_TOKEN, with a token that may write."
            ) from None
        raise RunError(f"The hub did not take the model: {error}") from None
    except Exception as error:
        if type(error).__module__.startswith("http"):  # the hub's HTTP library differs between releases
            raise RunError(f"The hub at {hub.endpoint} cannot be reached: {error}") from None
        raise
    return str(url)

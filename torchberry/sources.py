"""Finds a model's files: in a folder, or on the Hugging Face Hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from api import model_files
from api.errors import ModelLoadError


@dataclass(frozen=True)
class Source:
    given: str
    """A hub id or a path, as the user wrote it."""

    @property
    def folder(self) -> Path | None:
        path = Path(self.given).expanduser()
        return path.absolute() if path.is_dir() else None

    @property
    def archive(self) -> Path | None:
        path = Path(self.given).expanduser()
        return path.absolute() if path.suffix.lower() == ".mar" and not path.is_dir() else None

    @property
    def name(self) -> str:
        """The last part, in the characters that TorchServe allows in a name."""
        last = Path(self.given).name
        if self.folder and last in ("", "..", "~"):
            last = self.folder.resolve().name
        return re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}", "-", last).lstrip("_.-") or "model"


@dataclass(frozen=True)
class Files:
    small: list[Path]
    weights: list[Path]


def fetch(source: Source) -> Files:
    if source.archive:
        raise ModelLoadError("it is an archive already")
    folder = source.folder or _download(source.given)
    if not (folder / model_files.CONFIG).exists():
        raise ModelLoadError(f"it has no {model_files.CONFIG}")
    tokenizers = (model_files.TOKENIZER, *model_files.OLDER_TOKENIZERS)
    if not any((folder / name).exists() for name in tokenizers):
        raise ModelLoadError(f"it has no {model_files.TOKENIZER}, so it cannot generate text")
    weights = model_files.weight_files(folder)
    if missing := [file.name for file in weights if not file.exists()]:
        raise ModelLoadError(f"it has no {missing[0]}")
    names = (model_files.CONFIG, *tokenizers, model_files.WEIGHTS_INDEX)
    small = [folder / name for name in (*names, *model_files.OPTIONAL)]
    return Files([file for file in small if file.exists()], weights)


def _download(repository: str) -> Path:
    """File by file, which also works through mirrors that cannot list a repository."""
    try:
        folder = Path(hf_hub_download(repository, model_files.CONFIG)).parent

        def get(name: str) -> bool:
            try:
                # The folder is named for a commit, so that all files come from the same one.
                hf_hub_download(repository, name, revision=folder.name)
            except errors.EntryNotFoundError as problem:
                # With no network, what is in the cache is served.
                if _status(problem) not in (404, None):
                    raise
            return (folder / name).exists()

        older = () if get(model_files.TOKENIZER) else model_files.OLDER_TOKENIZERS
        for name in (*older, *model_files.OPTIONAL):
            get(name)
        if not get(model_files.WEIGHTS) and get(model_files.WEIGHTS_INDEX):
            for file in model_files.weight_files(folder):
                get(file.name)
    except errors.GatedRepoError:
        raise ModelLoadError(
            f"it is gated. Accept its terms at https://huggingface.co/{repository} and set HF_TOKEN"
        ) from None
    except errors.HFValidationError:
        raise ModelLoadError("it is neither a folder nor a Hugging Face model id") from None
    except (errors.HfHubHTTPError, errors.EntryNotFoundError) as problem:
        raise ModelLoadError(_explain(_status(problem))) from None
    return folder


def _status(problem: BaseException) -> int | None:
    """The hub's answer, or None if there was none."""
    for candidate in (problem, problem.__cause__):
        if isinstance(candidate, errors.HfHubHTTPError):
            return candidate.response.status_code
    return None


def _explain(status: int | None) -> str:
    if status is None:
        return "it is not a folder, and Hugging Face cannot be reached"
    if status in (401, 403, 404):
        return "it is not a folder, nor a model on Hugging Face (a private one needs HF_TOKEN)"
    return f"Hugging Face answered with HTTP {status}"

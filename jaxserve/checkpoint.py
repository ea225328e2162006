"""Finds a checkpoint's files, in a folder or on the Hugging Face hub. Only files that will be read are downloaded."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm

from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.files import parse_json, read_bytes

# Without this, importing transformers announces that PyTorch is missing and that models won't be available.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

type PathLike = str | os.PathLike[str]

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MANIFEST = "jaxserve.json"  # of a folder that `jaxserve convert` wrote
ADAPTER_CONFIG = "adapter_config.json"
GPTQ_SETTINGS = "quantize_config.json"
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)

_MOST_JSON_BYTES = 1 << 28  # a tokenizer.json may have tens of megabytes
_NO_GGUF = "GGUF is not supported: choose the safetensors checkpoint that it was made from."


@dataclass(frozen=True)
class Checkpoint:
    """A folder of model files. A hub repository's folder is its snapshot in the cache, filled on demand."""

    name: str
    folder: Path
    on_hub: bool
    download_dir: PathLike | None

    def read_json(self, file: str) -> dict[str, Any] | None:
        """The file's object, or None if there is no such file."""
        path = self.folder / file
        try:
            value = parse_json(read_bytes(path, str(path), _MOST_JSON_BYTES), str(path))
        except InvalidInputError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return None
            raise CheckpointError(f"{error}. Correct it or download it again.") from error
        if not isinstance(value, dict):
            raise CheckpointError(f"{path} must hold a JSON object. Correct it or download it again.")
        return value

    def has(self, file: str) -> bool:
        return (self.folder / file).exists()

    def missing(self, what: str, advice: str) -> CheckpointError:
        if self.on_hub and huggingface_hub.is_offline_mode():
            advice = "Offline mode is on: unset HF_HUB_OFFLINE to download what the cache lacks."
        elif any(self.folder.glob("*.gguf")) or (self.on_hub and "gguf" in self.name.lower()):
            advice = _NO_GGUF
        elif not what.startswith("adapter_") and self.has(ADAPTER_CONFIG) and not self.has("config.json"):
            advice = "It is an adapter: give the model that it was trained on, and name the adapter in lora_modules."
        return CheckpointError(f"{self.name} has no {what}. {advice}")

    def fetch(self, patterns: Sequence[str]) -> None:
        """Downloads the large files that match, if the checkpoint is on the hub."""
        if self.on_hub:
            # A snapshot's folder is named after its commit, so the weights belong to the configuration that was read.
            _download(self.name, patterns, self.folder.name, self.download_dir, tqdm)

    def weight_files(self) -> list[Path]:
        """The shards that the index names, or else the single file. The checkpoint was opened with `INDEX`."""
        index = self.read_json(INDEX)
        files = [WEIGHTS] if index is None else self._shards(index)
        absent = self._absent(files)
        # AutoGPTQ names its one file after its settings.
        if absent and index is None and (base := (self.read_json(GPTQ_SETTINGS) or {}).get("model_file_base_name")):
            files = [PurePosixPath(f"{base}.safetensors").name]
            absent = self._absent(files)
        if absent and index is None:
            raise self.missing(
                f"{WEIGHTS} or {INDEX}",
                "Only safetensors are read, since unpickling a .bin or .pth file can run code. "
                "Convert the weights with transformers' save_pretrained.",
            )
        if absent:
            raise self.missing(f"{absent[0]}, which {INDEX} names", "Download or copy the checkpoint again.")
        return [self.folder / file for file in files]

    def _absent(self, files: list[str]) -> list[str]:
        """Those that downloading does not bring either."""
        if not all((self.folder / file).is_file() for file in files):
            self.fetch([glob.escape(file) for file in files])
        return [file for file in files if not (self.folder / file).is_file()]

    def _shards(self, index: dict[str, Any]) -> list[str]:
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise CheckpointError(f"{self.folder / INDEX} has no weight_map. Download or save the checkpoint again.")
        files = sorted(set(map(str, weight_map.values())))
        for file in map(PurePosixPath, files):
            if file.is_absolute() or ".." in file.parts or file.suffix != ".safetensors":
                raise CheckpointError(
                    f"{self.folder / INDEX} names {file}, but shards must be .safetensors files inside the checkpoint."
                )
        return files


def open_checkpoint(
    name: PathLike, patterns: Sequence[str], *, revision: str | None = None, download_dir: PathLike | None = None
) -> Checkpoint:
    """Opens a folder, or else a hub repository, whose files that match `patterns` are downloaded."""
    name = os.fspath(name)
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        if revision is not None:
            raise InvalidInputError(f"revision applies to a model on the hub, but {name} is a folder")
        return Checkpoint(name, Path(path), False, None)
    if path.endswith(".gguf"):
        raise CheckpointError(f"{name} names a GGUF file. {_NO_GGUF}")
    if os.path.exists(path):
        raise CheckpointError(f"{name} is a file. Give the folder that holds config.json and the safetensors files.")
    return Checkpoint(name, _download(name, patterns, revision, download_dir, _NoBar), True, download_dir)


class _NoBar(tqdm):
    """For small files: the library draws its bars even when everything is cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _download(
    name: str, patterns: Sequence[str], revision: str | None, download_dir: PathLike | None, bar: type[tqdm]
) -> Path:
    cache_dir = None if download_dir is None else Path(download_dir)
    log_in = "set HF_TOKEN to a token that may read it, or run `hf auth login`"
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, cache_dir=cache_dir, allow_patterns=list(patterns), tqdm_class=bar
        )
    except hub_errors.HFValidationError as error:
        raise CheckpointError(f"{name!r} is neither a folder nor a hub name such as 'owner/model'.") from error
    except hub_errors.GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated. Ask for access at {huggingface_hub.constants.ENDPOINT}/{name}, then {log_in}."
        ) from error
    except hub_errors.RepositoryNotFoundError as error:
        raise CheckpointError(
            f"{name} is neither a folder nor a repository on the hub. Check the spelling; if it is private, {log_in}."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{name} has no revision {revision!r}. Give a branch, tag or commit.") from error
    except hub_errors.LocalEntryNotFoundError as error:
        if huggingface_hub.is_offline_mode():
            cause = "offline mode is on. Unset HF_HUB_OFFLINE to download it"
        else:
            cause = f"the hub did not serve it ({error.__cause__ or error}). Check the connection and HF_TOKEN"
        raise CheckpointError(f"{name} is neither a folder nor wholly in the download cache, and {cause}.") from error
    except OSError as error:
        raise CheckpointError(f"{name} could not be downloaded: {error}") from error
    return Path(folder)

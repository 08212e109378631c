"""Finds a model's files, in a folder or on the hub, and says in one line why it cannot."""

import contextlib
import fnmatch
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rljax.errors import InputError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".model", ".json", ".safetensors", ".bin", ".gguf")
# Config, tokenizer, chat template and the index of the weights, but never the weights.
_DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


def locate(name: str, wanted: Sequence[str] = _DESCRIPTIONS) -> Path:
    """The folder that `name` stands for. From the hub, those of `wanted` that exist are fetched."""
    if not name:
        raise InputError("no model is named: give a hub name or a folder")
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{name} is a file: give the folder that holds the model")
    if not _HUB_NAME.fullmatch(name) or name.endswith(_FILE_SUFFIXES):
        raise InputError(f"no such file or folder: {name}")
    return _download(name, wanted)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; an empty one if there is no such file."""
    try:
        value = json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    return value


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def one_line(error: BaseException) -> str:
    """Another library's error, fit to end an InputError's message."""
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextlib.contextmanager
def quiet(library: str) -> Iterator[None]:
    """Silences a library's log, also while it is first imported and sets its own level."""
    logger = logging.getLogger(library)
    handlers, propagate = list(logger.handlers), logger.propagate

    def drop(record: logging.LogRecord) -> bool:
        return False

    # The filter stops the library's top logger; the handlers' stop the loggers below it.
    for target in (logger, *handlers):
        target.addFilter(drop)
    logger.propagate = False
    try:
        yield
    finally:
        for target in (logger, *handlers):
            target.removeFilter(drop)
        if logger.handlers == handlers:
            logger.propagate = propagate


def _download(name: str, wanted: Sequence[str]) -> Path:
    from huggingface_hub import errors, utils

    bars_were_off = utils.are_progress_bars_disabled()
    # Only a download of weights is long enough to deserve a bar.
    if not bars_were_off and _all_cached_or_small(name, wanted):
        utils.disable_progress_bars()
    try:
        with quiet("huggingface_hub"):
            return _fetch(name, wanted)
    except Exception as error:  # The HTTP client's own errors come through too.
        causes = (error, error.__cause__)
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            problem = "is gated: accept its licence on the hub, then run `hf auth login`"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            problem = "is neither a folder nor a model on the hub (if private, run `hf auth login`)"
        elif isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
            problem = "is not a folder, is not fully cached, and the hub is offline or unreachable"
        else:
            problem = f"is not a folder, and fetching it from the hub failed: {one_line(error)}"
        raise InputError(f"{name} {problem}") from error
    finally:
        if not bars_were_off:
            utils.enable_progress_bars()


def _fetch(name: str, wanted: Sequence[str]) -> Path:
    """A snapshot that holds all of `wanted` that the hub lists.

    A mirror may list a branch's files and not its commit's. `snapshot_download` then fails, or
    returns whatever part is cached, so the files are asked for by name, as transformers does.
    """
    import huggingface_hub
    from huggingface_hub import errors

    folder = None
    try:
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=list(wanted)))
    except errors.LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, errors.HfHubHTTPError):
            raise
    try:
        listed = huggingface_hub.list_repo_files(name)
    except Exception:
        if folder is None:
            raise
        return folder  # Offline, the cache is all there is.
    found = [file for pattern in wanted for file in fnmatch.filter(listed, pattern)]
    if folder and all((folder / file).exists() for file in found):
        return folder
    # With none wanted, any file leads to the folder, in which the caller sees what is missing.
    folders = {
        Path(huggingface_hub.hf_hub_download(name, file)).parents[file.count("/")]
        for file in found or fnmatch.filter(listed, "*config.json")
    }
    if len(folders) != 1:
        raise ValueError("its files changed meanwhile" if folders else "it has no config.json")
    return folders.pop()


def _all_cached_or_small(name: str, wanted: Sequence[str]) -> bool:
    import huggingface_hub

    weights = [file for file in wanted if file.endswith(".safetensors")]
    return all(huggingface_hub.try_to_load_from_cache(name, file) for file in weights)

"""Text to ids and back, through transformers or SentencePiece. Knows nothing of tasks."""

import datetime
import itertools
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from rljax.errors import InputError
from rljax.models import files
from rljax.task import Message

# transformers passes options to its Rust tokenizer by changing it, so threads must take turns.
_LOCK = threading.Lock()
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SENTENCEPIECE = "SentencePieceBackend"
# AutoTokenizer imports torch where that is installed, which costs seconds and hundreds of
# megabytes. These classes are what it would choose when a folder names them.
_DIRECT = {
    "PreTrainedTokenizer": "PreTrainedTokenizerFast",
    "TokenizersBackend": "PreTrainedTokenizerFast",
    "GPT2Tokenizer": "GPT2Tokenizer",
    "Qwen2Tokenizer": "Qwen2Tokenizer",
}


class Vocabulary(Protocol):
    """What `Tokenizer` needs from a library.

    Attributes:
      size: One more than the largest id.
      added: The text of each token that is matched whole, before the rest is split.
      special: The ids that are marked as not being text.
      uses_bos: Plain text starts with `bos`.
    """

    size: int
    added: dict[int, str]
    special: set[int]
    bos: int | None
    eos: int | None
    pad: int | None
    uses_bos: bool
    has_template: bool

    def encode(self, text: str, *, literal: bool = False) -> list[int]:
        """Adds no BOS. With `literal`, a special token's text is spelt out as ordinary tokens."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def apply_template(
        self, messages: list[Message], today: datetime.date, /, **options: Any
    ) -> str: ...

    def save(self, folder: Path) -> None: ...


def has_vocabulary(folder: Path) -> bool:
    return any((folder / f).exists() for f in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def load_vocabulary(path: Path) -> Vocabulary:
    """From a SentencePiece file or a Hugging Face folder."""
    if path.is_file():
        return _SentencePiece(path)
    settings = files.read_json(path / "tokenizer_config.json")
    if settings.get("auto_map"):
        raise InputError(f"the tokenizer in {path} needs remote code, which is not supported")
    declared = str(settings.get("tokenizer_class") or "").removesuffix("Fast")
    raw = not settings and not (path / "tokenizer.json").exists()
    if (raw or declared == _SENTENCEPIECE) and (path / "tokenizer.model").exists():
        return _SentencePiece(path / "tokenizer.model")
    if not declared and files.read_json(path / "config.json").get("model_type") == "gpt2":
        declared = "GPT2Tokenizer"
    return _Transformers(path, _DIRECT.get(declared, "AutoTokenizer"))


class _Transformers:
    def __init__(self, folder: Path, class_name: str) -> None:
        with files.quiet("transformers"):
            import transformers
        try:
            with files.quiet("transformers"):
                loader = getattr(transformers, class_name)
                hf = loader.from_pretrained(str(folder), trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            reason = files.one_line(error)
            raise InputError(f"cannot load the tokenizer in {folder}: {reason}") from error
        if not hf.chat_template:  # Where a multimodal model's processor keeps it.
            hf.chat_template = files.read_json(folder / "chat_template.json").get("chat_template")
        self._hf = hf
        added = hf.added_tokens_decoder
        self.size = max(hf.get_vocab().values()) + 1
        self.added = {i: token.content for i, token in added.items()}
        self.special = {i for i, token in added.items() if token.special}
        self.bos, self.eos, self.pad = hf.bos_token_id, hf.eos_token_id, hf.pad_token_id
        self.uses_bos = self.bos is not None and hf.encode("a")[:1] == [self.bos]
        self.has_template = bool(hf.chat_template)

    def encode(self, text: str, *, literal: bool = False) -> list[int]:
        with _LOCK:
            return self._hf.encode(
                text, add_special_tokens=False, split_special_tokens=literal, verbose=False
            )

    def decode(self, ids: Sequence[int]) -> str:
        with _LOCK:
            return self._hf.decode(list(ids), clean_up_tokenization_spaces=False)

    def apply_template(
        self, messages: list[Message], today: datetime.date, /, **options: Any
    ) -> str:
        # transformers would answer `strftime_now` from the clock, and takes no function instead.
        template = self._hf.get_chat_template(options.get("chat_template"), options.get("tools"))
        options["chat_template"] = _NOW.sub(lambda call: repr(today.strftime(call[2])), template)
        return self._hf.apply_chat_template(messages, tokenize=False, **options)

    def save(self, folder: Path) -> None:
        # A template left by an earlier tokenizer would be read as this one's.
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        with files.quiet("transformers"):
            self._hf.save_pretrained(str(folder))


class _SentencePiece:
    def __init__(self, file: Path) -> None:
        import sentencepiece

        try:
            self._model = model = sentencepiece.SentencePieceProcessor()
            model.LoadFromSerializedProto(file.read_bytes())
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{file} is not a SentencePiece model; for any other tokenizer, give its folder"
            ) from error
        self.size = model.vocab_size()
        self.special = {i for i in range(self.size) if model.is_control(i)}
        self.added = {i: model.id_to_piece(i) for i in self.special}
        ids = model.bos_id(), model.eos_id(), model.pad_id()
        self.bos, self.eos, self.pad = (i if i >= 0 else None for i in ids)
        self.uses_bos = self.bos is not None
        self.has_template = False

    def encode(self, text: str, *, literal: bool = False) -> list[int]:
        return self._model.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        # SentencePiece itself decodes control tokens to nothing.
        runs = itertools.groupby(ids, self.special.__contains__)
        return "".join(
            "".join(self.added[i] for i in run) if special else self._model.decode(list(run))
            for special, run in runs
        )

    def apply_template(
        self, messages: list[Message], today: datetime.date, /, **options: Any
    ) -> str:
        raise ValueError("a SentencePiece model has no chat template")

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.model").write_bytes(self._model.serialized_model_proto())
        ids = {"bos": self.bos, "eos": self.eos, "pad": self.pad, "unk": self._model.unk_id()}
        tokens = {f"{k}_token": self._model.id_to_piece(i) for k, i in ids.items() if i is not None}
        # AutoTokenizer picks its class by model family, and they ask for BOS in different words.
        bos = {"special_tokens_pattern": "bos", "add_bos_token": True} if self.uses_bos else {}
        settings = {"tokenizer_class": _SENTENCEPIECE, **tokens, **bos}
        files.write_json(folder / "tokenizer_config.json", settings)

"""A checkpoint's tokenizer, safe to share between threads."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve import checks
from jaxserve.checkpoint import TOKENIZER_FILES, PathLike, open_checkpoint
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.text.chat import Message, render_chat
from jaxserve.text.decoder import BROKEN, Decoder, Vocabulary
from jaxserve.text.template_files import read_template

# Cutting a text changes only the tokens near the cut, so a start with this many too many settles the matter.
_CUT_TOKENS = 256
_KEPT_TEXTS = 4096  # of single tokens. A scored prompt asks for thousands in a step, and most of them again
_CHARACTERS_A_TOKEN = 6  # more than most text has, so most prompts that fit are tokenised once
# As in transformers. These declare a class that is not theirs, such as GPT-2's, which would split text elsewhere.
_NEVER_REBUILT = ("mistral", "phi3")
# Where a model that takes images may keep its chat template. The first that has one wins over the tokenizer's.
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json")
_TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_PLAIN_STARTS = (b"{\n", b'{"', b"{}")  # of JSON as transformers saves it


class Tokenizer:
    """Calls the Rust tokenizer directly: transformers' wrapper changes its settings as it encodes, so threads clash."""

    def __init__(self, pretrained: Any, image_token_id: object = None) -> None:
        self._pretrained = pretrained
        if isinstance(pretrained.chat_template, str):  # transformers saves a file's BOM into the JSON, as text
            pretrained.chat_template = pretrained.chat_template.removeprefix("\ufeff")
        self._backend = pretrained.backend_tokenizer
        # A tokenizer saved after training may still cut or pad every text.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocabulary = Vocabulary(self._backend)
        self.known_ids = np.array(sorted(self.vocabulary.known), np.int32)
        self.known_ids.flags.writeable = False
        self.eos_token_id: int | None = pretrained.eos_token_id
        text_of = functools.partial(self.vocabulary.text, inside_text=True)
        self._token_text = functools.lru_cache(_KEPT_TEXTS)(lambda token: text_of([token]))
        self._bos: int | None = pretrained.bos_token_id
        self._adds_bos = self.encode("")[:1] == [self._bos]
        added = {token: entry.content for token, entry in self._backend.get_added_tokens_decoder().items()}
        usual = "<image>" if "<image>" in added.values() else None
        self._image_token = added.get(image_token_id) if isinstance(image_token_id, int) else usual

    def encode(self, text: str, *, add_special_tokens: bool = True, max_model_len: int | None = None) -> list[int]:
        """A text far past `max_model_len` is refused before all of it is tokenised."""
        return self._encode("prompt", text, add_special_tokens, max_model_len)

    def encode_chat(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True, max_model_len: int | None = None
    ) -> list[int]:
        """A conversation's ids. They start with one BOS if the template or the tokenizer adds any."""
        text = self.render_chat(messages, add_generation_prompt=add_generation_prompt)
        return self.encode_rendered(text, max_model_len=max_model_len)

    def encode_rendered(self, text: str, *, max_model_len: int | None = None) -> list[int]:
        """As `encode_chat`, from the text of `render_chat`."""
        ids = self._encode("messages", text, False, max_model_len)
        leading = next((index for index, token in enumerate(ids) if token != self._bos), len(ids))
        return [self._bos, *ids[leading:]] if self._bos is not None and (leading or self._adds_bos) else ids

    def render_chat(self, messages: Sequence[Message], **options: Any) -> str:
        """A conversation's text. The options are those of `chat.render_chat`."""
        return render_chat(self._pretrained, messages, image_token=self._image_token, **options)

    @property
    def chat_template(self) -> Any:
        """Its text, a mapping of names to such texts, or None."""
        return self._pretrained.chat_template

    @chat_template.setter
    def chat_template(self, template: str) -> None:
        self._pretrained.chat_template = template

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text that a `TextStream` with no prompt gives. Ids that the tokenizer lacks have none."""
        tokens = [checks.integer("each token id", token, 0) for token in ids]
        text = self._backend.decode(tokens, skip_special_tokens)
        if BROKEN not in text:
            return text
        # With byte fallback, the library lets one stray byte void the whole characters around it.
        decoder = Decoder(self.vocabulary, (), skip_special_tokens=skip_special_tokens)
        return "".join(map(decoder.push, tokens)) + decoder.flush()

    def definition(self) -> str:
        """As in tokenizer.json, with every added token."""
        return self._backend.to_str()

    def token_text(self, token: int) -> str:
        """A token as it reads inside a text, with its leading space. Special tokens are shown."""
        return self._token_text(token)

    def _encode(self, field: str, text: str, add_special_tokens: bool, max_model_len: int | None) -> list[int]:
        if not isinstance(text, str):
            checks.refuse(field, "a string", text)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(f"{field} must be valid Unicode, with no lone surrogate") from error

        def ids(part: str) -> list[int]:
            # Unlike `encode`, this releases the GIL and works out no offsets.
            return self._backend.encode_batch_fast([part], add_special_tokens=add_special_tokens)[0].ids

        if max_model_len is not None:
            end = (max_model_len + _CUT_TOKENS) * _CHARACTERS_A_TOKEN
            while end < len(text):
                if (count := len(ids(text[:end]))) > max_model_len + _CUT_TOKENS:
                    raise InvalidInputError(
                        f"the first {end} characters of {field} have {count} tokens, but max_model_len is "
                        f"{max_model_len}, the output included"
                    )
                end *= 2
        return ids(text)


def load_tokenizer(name: PathLike, *, revision: str | None = None, download_dir: PathLike | None = None) -> Tokenizer:
    """The tokenizer of a hub name or folder."""
    files = (*TOKENIZER_FILES, *_PROCESSOR_FILES, "config.json")
    checkpoint = open_checkpoint(name, files, revision=revision, download_dir=download_dir)
    if not (checkpoint.folder / "tokenizer.json").is_file():
        raise checkpoint.missing(
            "tokenizer.json",
            "Name another source with the tokenizer option, or set skip_tokenizer_init to work with token ids. "
            "transformers' save_pretrained makes one from a tokenizer.model.",
        )
    read = {file: checkpoint.read_json(file) for file in files if file.endswith(".json")}
    settings, definition, config = (read[file] or {} for file in (*TOKENIZER_FILES[:2], "config.json"))
    templates = [(read[file] or {}).get("chat_template") for file in _PROCESSOR_FILES]
    rewritten = _rewritten(checkpoint.folder, read)

    import transformers  # takes seconds, which a process that loads no tokenizer is spared

    try:
        if config.get("model_type") not in _NEVER_REBUILT and _is_rebuilt(settings, definition):
            # An empty configuration leaves the choice of class to the tokenizer's own files.
            blank = transformers.PreTrainedConfig()
            load = functools.partial(transformers.AutoTokenizer.from_pretrained, config=blank, trust_remote_code=False)
        else:
            load = transformers.PreTrainedTokenizerFast.from_pretrained
        with _overlaid(checkpoint.folder, rewritten) as folder:
            pretrained = load(folder)
        pretrained.chat_template = next(filter(None, templates), pretrained.chat_template)
        return Tokenizer(pretrained, config.get("image_token_id", config.get("image_token_index")))
    except Exception as error:  # tokenizers raises plain Exception
        cause = "it needs code of its own, and a checkpoint's code is never run" if "auto_map" in settings else error
        raise CheckpointError(
            f"The tokenizer in {checkpoint.folder} cannot be loaded: {cause}. Download its files again, or name "
            "another source with the tokenizer option."
        ) from error


def _rewritten(folder: Path, objects: Mapping[str, Any]) -> dict[str, str]:
    """As we read them, the files that transformers would refuse or misread: it takes no BOM, and keeps blank lines."""
    texts = {}
    for file, value in objects.items():
        if value is not None:
            with (folder / file).open("rb") as stored:
                if stored.read(2) not in _PLAIN_STARTS:
                    texts[file] = json.dumps(value)
    for path in (path for pattern in _TEMPLATE_FILES for path in folder.glob(pattern) if path.is_file()):
        try:
            text = read_template(path, str(path))
        except InvalidInputError as error:
            raise CheckpointError(f"{error}.") from error
        if text.removesuffix("\n") != path.read_text("utf-8").removesuffix("\n"):
            texts[str(path.relative_to(folder))] = text
    return texts


@contextlib.contextmanager
def _overlaid(folder: Path, texts: Mapping[str, str]) -> Iterator[Path]:
    """transformers takes only a folder. With no `texts` nothing is written, so the disk may be full or read-only."""
    if not texts:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="jaxserve-tokenizer-") as name:
        for file, text in texts.items():
            Path(name, file).parent.mkdir(exist_ok=True)
            Path(name, file).write_text(text, "utf-8")
        for path in folder.absolute().iterdir():
            if not (link := Path(name, path.name)).exists():
                link.symlink_to(path)
        yield Path(name)


def _is_rebuilt(settings: dict[str, Any], definition: dict[str, Any]) -> bool:
    """Whether the declared class builds the pipeline, as in transformers, or tokenizer.json is used as it stands.

    Some Llama 3 fine-tunes declare Llama 2's class, which would drop every space from their byte-level text.
    """
    declared = settings.get("tokenizer_class")
    byte_level = (definition.get("decoder") or {}).get("type") == "ByteLevel"
    return declared is not None and not (byte_level and declared.startswith("LlamaTokenizer"))

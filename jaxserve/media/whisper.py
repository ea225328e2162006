"""What Whisper's prompts are made of: a clip's spectrogram, and the tokens that open a transcript."""

from dataclasses import dataclass
from typing import Self

from jaxserve import checks
from jaxserve.config import EncoderInfo
from jaxserve.errors import InvalidInputError
from jaxserve.media import audio
from jaxserve.params import SamplingParams
from jaxserve.request import Media

TIMESTAMPS = "whisper_timestamps"  # the logits processor that every Whisper has


@dataclass(frozen=True, kw_only=True)
class Whisper:
    """An `EncoderInfo`'s settings."""

    start: int
    opening: list[int]  # the checkpoint's own. `start` stands again in the place of a language that is to be detected
    languages: dict[str, int]  # by code. With `tasks`, empty for a model that knows only English
    language: str | None  # a fine-tune may name its own
    tasks: dict[str, int]
    no_timestamps: int | None  # the timestamps follow it in the vocabulary
    latest_start: int  # the most that a clip's first timestamp may be, in the encoder's outputs
    previous: int | None  # opens the text that came before
    banned: list[int]
    banned_first: list[int]
    bins: int
    frames: int
    rate: int
    fft: int
    hop: int

    @classmethod
    def of(cls, encoder: EncoderInfo) -> Self:
        return cls(**encoder.settings)

    @property
    def clip_samples(self) -> int:
        return self.frames * self.hop

    def clip(self, samples: audio.Samples) -> Media:
        mel = audio.log_mel(samples, bins=self.bins, frames=self.frames, rate=self.rate, fft=self.fft, hop=self.hop)
        return Media.of(mel, length=self.frames // 2)

    def only_clip(self, recording: object) -> Media:
        pieces = audio.pieces(recording, self.rate, self.clip_samples)
        first = next(pieces)
        if next(pieces, None) is not None:
            raise InvalidInputError(
                f"audio is longer than the {self.clip_samples / self.rate:g} s that one request holds. Use "
                "LLM.transcribe or AsyncLLM.transcribe, which take any length"
            )
        return self.clip(first)

    def code_of(self, language: object) -> str:
        """From a code, a token or an English name."""
        name = checks.text("language", language, 64).strip().lower().removeprefix("<|").removesuffix("|>")
        known = self.languages or {"en": 0}
        code = name if name in known else language_codes().get(name)
        if code not in known:
            checks.refuse("language", f"one that the model has ({', '.join(sorted(known))})", language)
        return str(code)

    def detection(self) -> SamplingParams:
        """Chooses the language, after a prompt of `start` alone."""
        return SamplingParams(max_tokens=1, temperature=0, allowed_token_ids=list(self.languages.values()))


def language_codes() -> dict[str, str]:
    """By English name. A language's usual name comes first."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE  # takes seconds

    return TO_LANGUAGE_CODE

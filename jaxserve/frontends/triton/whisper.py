"""`whisper_bls`: speech in, text out."""

import asyncio

from jaxserve import checks
from jaxserve.engine import transcription
from jaxserve.engine.client import EngineClient
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.serving import together
from jaxserve.frontends.triton import tensors
from jaxserve.frontends.triton.calls import Call, Outputs, Row
from jaxserve.media.audio import Audio
from jaxserve.metrics.progress import Progress

_RATE = 16_000


async def transcribe(call: Call, client: EngineClient, arrived: float) -> tuple[Outputs, list[Progress]]:
    """The response, and the engine's requests that made it."""
    progress: list[Progress] = []
    turns = asyncio.Semaphore(transcription.SIDE_BY_SIDE)

    async def text_of(row: Row) -> str:
        prefix = row.get("text_prefix")
        async with turns:
            # In Triton, no prefix means English.
            job = await transcription.prepare(client, _audio(row), None, language="en", prefix=prefix)
            result = await job.finish(client, priority=call.priority, arrived=arrived)
        progress.extend(job.progress)
        return result.text

    texts = tensors.strings(await together(map(text_of, call.rows)))
    return call.select({"transcripts": texts[:, None] if call.model.max_batch_size else texts}), progress


def _audio(row: Row) -> Audio:
    wav = row["wav"]
    if not isinstance(wav, bytes):
        return wav[: checks.integer("wav_lens", row.get("wav_lens", len(wav)), 1, len(wav))], _RATE
    if "wav_lens" in row:
        raise InvalidInputError("wav_lens cannot be given with a file, which states its own length")
    return wav

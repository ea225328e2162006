"""`/v1/completions`."""

import time
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from jaxserve import checks
from jaxserve.engine import intake
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.limits import MAX_REPEATED
from jaxserve.frontends.openai import logprobs
from jaxserve.frontends.openai.bodies import Completion, Json, converted, read
from jaxserve.frontends.openai.guides import Guide, asked_guide
from jaxserve.frontends.openai.replies import Reply, prompt_ids
from jaxserve.frontends.openai.service import Service
from jaxserve.params import DEFAULTS, SamplingParams, group_size
from jaxserve.request import CompletionOutput, RequestOutput

MAX_CHOICES = 2048  # of all a request's prompts


async def complete(service: Service, request: web.Request) -> web.StreamResponse:
    body, raw, adapter = await service.read(request)
    service.check_writes(body)
    arrived = time.monotonic()

    def prepare() -> tuple[Completion, dict[str, Any], list[list[int]], Guide | None]:
        asked, fields = read(body, Completion), service.fields(body)
        if "max_tokens" not in body:  # to Aphrodite, null is all that fits
            fields["max_tokens"] = DEFAULTS["max_tokens"]
        if fields.get("max_tokens") == 0 and not asked.echo:
            raise InvalidInputError("max_tokens must be at least 1, unless echo is true")
        if asked.stream and fields.get("prompt_logprobs"):
            raise InvalidInputError("prompt_logprobs cannot be streamed; echo with logprobs can")
        fields["logprobs"] = asked.logprobs
        if asked.echo:
            intake.require(service.tokenizer, "echo")
            fields.setdefault("prompt_logprobs", asked.logprobs)
        return asked, fields, _prompts(service, asked, fields), asked_guide(body, service.tokenizer)

    asked, fields, prompts, guide = await service.serving.client.prepare(prepare, raw)
    params = await service.params(fields, prompts, guide, "never")
    _check_size(asked, prompts, params)
    scored = body.get("prompt_logprobs") is not None
    return await _Completions(service, asked, prompts, params, scored).send(request, arrived, adapter, {})


def _prompts(service: Service, asked: Completion, fields: dict[str, Any]) -> list[list[int]]:
    given = asked.prompt
    if isinstance(given, str) or not (given and isinstance(given[0], str | list)):
        given = [given]
    asked.prompt = checks.items("prompt", given, service.options.max_client_batch_size or MAX_CHOICES)
    if isinstance(given[0], str):
        texts, special = converted("prompt", given, list[str]), asked.add_special_tokens
        prompts = [service.encode("prompt", text, fields, add_special_tokens=special) for text in texts]
    else:
        prompts = converted("prompt", given, list[list[int]])
    for ids in prompts:  # before any of them runs
        if not ids:
            raise InvalidInputError("prompt must have at least one token")
        checks.token_ids("each token id of prompt", ids, service.serving.client.info.vocab_size)
    return prompts


def _check_size(asked: Completion, prompts: Sequence[Sequence[int]], params: SamplingParams) -> None:
    if (choices := len(prompts) * group_size(params)) > MAX_CHOICES:
        raise InvalidInputError(f"n times the number of prompts may be at most {MAX_CHOICES}, got {choices}")
    if asked.echo or asked.return_token_ids or params.prompt_logprobs is not None:
        repeated = sum(map(len, prompts)) * (params.n - 1) * (1 + (params.prompt_logprobs or 0))
        if repeated > MAX_REPEATED:
            raise InvalidInputError(
                f"n is too large: its choices would repeat {repeated} tokens and logprobs of the prompt, and the limit "
                f"is {MAX_REPEATED}"
            )


class _Completions(Reply):
    prefix, objects = "cmpl-", ("text_completion", "text_completion")
    _asked: Completion

    def __init__(
        self, service: Service, asked: Completion, prompts: list[list[int]], params: SamplingParams, scored: bool
    ) -> None:
        """With `scored`, the caller asked for `prompt_logprobs` itself."""
        super().__init__(service, asked, prompts, params)
        self._scored = scored
        self._offsets: dict[int, logprobs.Offsets] = {}  # by choice
        self._prompt_scores: dict[int, Any] = {}  # by prompt: they come once, and each choice repeats them

    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput, first: bool) -> Json:
        choice = {
            "index": index,
            "text": output.text,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        echoed = self._begin(choice, index, result) if first else None
        if output.logprobs is not None:
            offsets = self._offsets.get(index)
            places = list(map(offsets.of, output.token_ids)) if offsets else [0] * len(output.token_ids)
            own = logprobs.for_completion(output.token_ids, output.logprobs, places, self._names)
            choice["logprobs"] = {key: echoed[key] + own[key] for key in own} if echoed else own
        if self._asked.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _begin(self, choice: Json, index: int, result: RequestOutput) -> Json | None:
        """Adds what comes of the prompt, and returns its logprobs if it is echoed with them."""
        asked, ids, number, echoed = self._asked, result.prompt_token_ids, index // self._params.n, None
        scores = self._prompt_scores.setdefault(number, result.prompt_logprobs)
        if self._scored or not asked.stream:
            choice["prompt_logprobs"] = logprobs.for_prompt(scores) if self._scored else None
        if asked.return_token_ids:
            choice["prompt_token_ids"] = prompt_ids(result)
        text = ""
        if asked.echo:
            text, places = self._echo(number, ids)
            choice["text"] = text + choice["text"]
            if asked.logprobs is not None:
                echoed = logprobs.for_completion(ids, scores, places, self._names)
        if asked.logprobs is not None and (tokenizer := self._service.tokenizer):
            skip = self._params.skip_special_tokens
            self._offsets[index] = logprobs.Offsets(tokenizer, ids, len(text), skip_special_tokens=skip)
        return echoed

    def _echo(self, number: int, ids: list[int]) -> tuple[str, list[int]]:
        """The prompt's text, and with logprobs its tokens' offsets."""
        asked, tokenizer = self._asked, intake.require(self._service.tokenizer, "echo")
        placed = asked.logprobs is not None
        if isinstance(text := asked.prompt[number], str) and len(ids) == len(self._prompts[number]):  # not truncated
            special = asked.add_special_tokens
            return text, logprobs.prompt_offsets(tokenizer, text, add_special_tokens=special) if placed else []
        offsets = logprobs.Offsets(tokenizer, (), 0, skip_special_tokens=False)
        return tokenizer.decode(ids, skip_special_tokens=False), list(map(offsets.of, ids)) if placed else []

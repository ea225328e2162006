"""From the router's messages to the runner's requests, and from their tokens back."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.engine import intake
from jaxserve.engine.grammars import Grammars
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.tgi import prompts
from jaxserve.frontends.tgi.options import TgiOptions
from jaxserve.frontends.tgi.output import Output, Token, alternative
from jaxserve.frontends.tgi.sampling import Chooser, sampling_params
from jaxserve.media import images
from jaxserve.params import MAX_LOGPROBS, MAX_STOP_LENGTH, MAX_STOPS
from jaxserve.request import Request, end_ids
from jaxserve.shard import generate_pb2 as pb
from jaxserve.shard.rows import Rows, Run
from jaxserve.text.tokenizer import Tokenizer

logger = logging.getLogger("jaxserve")

_FINISH_REASONS = {
    "length": pb.FINISH_REASON_LENGTH,
    "eos_token": pb.FINISH_REASON_EOS_TOKEN,
    "stop_sequence": pb.FINISH_REASON_STOP_SEQUENCE,
}
_GUIDES = {pb.GRAMMAR_TYPE_JSON: "json_schema", pb.GRAMMAR_TYPE_REGEX: "regex"}


@dataclass(slots=True, eq=False)
class Member:
    """A request of a batch. One that was refused has no run."""

    id: int
    blocks: int
    run: Run | None = None
    output: Output | None = None
    seed: int | None = None
    refusal: str | None = None
    ended: bool = False

    @property
    def error(self) -> str | None:
        """Tokens that were made before a failure come first."""
        return self.refusal if self.run is None else None if self.run.ready else self.run.error


def prompt_of(message: pb.Request, info: EngineInfo, tokenizer: Tokenizer) -> prompts.Prompt:
    """An image's type is read from its bytes, since the router passes on whatever label its client gave.

    An image has no text, so a text model passes over it, as TGI's own shard does.
    """
    chunks, sees = message.input_chunks.chunks or [pb.InputChunk(text=message.inputs)], prompts.takes_images(info)
    images.check_count(info, len(files := [chunk.image.data for chunk in chunks if sees and chunk.HasField("image")]))
    mark = images.placeholder(info, tokenizer) if files else ""
    text = "".join(mark if chunk.HasField("image") else chunk.text for chunk in chunks)
    if prompts.split_links(info, tokenizer, text)[1]:
        raise InvalidInputError(
            "the router sent an image's link as text, as it does for a model_type that it does not know, such as "
            "llava: serve this model without the router"
        )
    ids = tokenizer.encode(text, add_special_tokens=message.add_special_tokens)
    return prompts.make_prompt(info, tokenizer, ids, files, message.truncate)


def slots_needed(prompt_length: int, max_new_tokens: int) -> int:
    """The last token is never computed."""
    return prompt_length + max_new_tokens - 1


class Translator:
    def __init__(
        self, tokenizer: Tokenizer, info: EngineInfo, options: TgiOptions, digests: Mapping[str, str], rows: Rows
    ) -> None:
        self._digests = digests
        self._tokenizer, self._info, self._options, self._rows = tokenizer, info, options, rows
        self._names = map(str, itertools.count())
        self._grammars = Grammars(tokenizer, info)
        self._grammars.vocabulary().exception()  # waits; a fault is for guided requests to report

    def member(self, message: pb.Request) -> Member:
        member = Member(message.id, len(message.blocks))
        try:
            chooser, stopping = _chooser(message.parameters), message.stopping_parameters
            prompt = prompt_of(message, self._info, self._tokenizer)
            request = self._request(message, prompt, chooser)
            blocks = self._blocks(message.blocks, len(request.prompt_token_ids), stopping.max_new_tokens)
            stops = checks.items("stop_sequences", stopping.stop_sequences, MAX_STOPS)
            member.output = Output(
                self._tokenizer,
                prompt.lead,
                max_new_tokens=stopping.max_new_tokens,
                end_ids=end_ids(request.params, self._info.eos_token_ids),
                stops=[checks.text("each of stop_sequences", stop, MAX_STOP_LENGTH) for stop in stops],
            )
            member.run = self._rows.begin(request, blocks, 0 if message.prefill_logprobs else message.cache_len)
            member.seed = chooser.reported_seed
        except InvalidInputError as error:
            member.refusal = str(error)
        return member

    def generation(self, member: Member) -> pb.Generation | None:
        """Takes the member's next token, if it has one."""
        run, output = member.run, member.output
        if member.error:
            return self._failure(member)
        if run is None or output is None or not run.ready:
            return None
        token, (chosen, *likeliest) = run.take()
        generation = pb.Generation(request_id=member.id, tokens=_tokens([output.add(token, chosen[1])]))
        if likeliest:
            generation.top_tokens.append(_tokens([alternative(self._tokenizer, *one[:2]) for one in likeliest]))
        if output.generated_tokens == 1 and run.request.params.prompt_logprobs is not None:
            prompt, prefill = run.request.prompt_token_ids, generation.prefill_tokens
            prefill.ids.extend(prompt)
            prefill.logprobs.extend([math.nan, *run.prompt_logprobs])
            prefill.texts.extend(map(self._tokenizer.token_text, prompt))
        if output.finish_reason:
            _end(generation, member, _FINISH_REASONS[output.finish_reason])
        return generation

    def _failure(self, member: Member) -> pb.Generation:
        """The protocol can fail only a whole batch. This ends one request, with the cause as a special token."""
        logger.warning("Request %d was ended: %r", member.id, member.error)
        token = Token(next(iter(self._info.eos_token_ids), 0), f"Error: {member.error}", math.nan, special=True)
        generation = pb.Generation(request_id=member.id, tokens=_tokens([token]))
        _end(generation, member, pb.FINISH_REASON_EOS_TOKEN)  # after LENGTH the router would send it again
        generation.generated_text.generated_tokens += 1
        return generation

    def _request(self, message: pb.Request, prompt: prompts.Prompt, chooser: Chooser) -> Request:
        parameters, stopping = message.parameters, message.stopping_parameters
        if (digest := self._digests.get(message.adapter_id)) is None and message.adapter_id:
            checks.refuse("adapter_id", f"one of the shard's LORA_ADAPTERS ({list(self._digests)})", message.adapter_id)
        kind = checks.one_of("grammar_type", parameters.grammar_type, (pb.GRAMMAR_TYPE_NONE, *_GUIDES))
        params = sampling_params(
            chooser,
            self._options,
            {_GUIDES[kind]: parameters.grammar} if kind else {},
            max_tokens=checks.integer("max_new_tokens", stopping.max_new_tokens, 1),
            logprobs=checks.integer("top_n_tokens", message.top_n_tokens, 0, MAX_LOGPROBS),
            prefill=message.prefill_logprobs,
            ignore_eos=stopping.ignore_eos_token,
        )
        given = self._info, self._tokenizer, prompt.given, params
        request = intake.make_request(*given, request_id=next(self._names), adapter=digest)
        return request if request.grammar is None else self._guided(request)

    def _guided(self, request: Request) -> Request:
        self._grammars.hold([request])
        while self._grammars.held:
            ready, refused = self._grammars.release(idle=True)
        if refused:
            raise InvalidInputError(refused[0].error)
        return ready[0]

    def _blocks(self, blocks: Sequence[int], prompt_length: int, max_new_tokens: int) -> list[int]:
        """Those that the request can fill. JAX would take a wrong one without a word."""
        info, slots = self._info, slots_needed(prompt_length, max_new_tokens)
        asked = f"{prompt_length} tokens and max_new_tokens of {max_new_tokens}"
        if slots >= info.max_model_len:
            raise InvalidInputError(f"{asked} are more than max_total_tokens, which is {info.max_model_len}")
        if len(blocks) < (count := -(-slots // info.block_size)):
            raise InvalidInputError(
                f"{asked} need {count} blocks, but it has {len(blocks)}: does the router use the shard's tokenizer"
                + (", and count no fewer tokens for an image?" if prompts.takes_images(info) else "?")
            )
        used = list(blocks[:count])
        checks.integer("each of blocks", max(used), 0, info.kv_cache_tokens // info.block_size - 1)
        if len(set(used)) < count:
            checks.refuse("blocks", "all different", used)
        return used


def _chooser(parameters: pb.NextTokenChooserParameters) -> Chooser:
    """A number that was left out arrives as 0."""
    return Chooser(
        temperature=parameters.temperature or 1.0,
        top_k=min(parameters.top_k, checks.INT32_MAX),
        top_p=parameters.top_p or 1.0,
        typical_p=parameters.typical_p or 1.0,
        do_sample=parameters.do_sample,
        seed=parameters.seed,
        repetition_penalty=parameters.repetition_penalty or 1.0,
        frequency_penalty=parameters.frequency_penalty,
        watermark=parameters.watermark,
    )


def _tokens(tokens: list[Token]) -> pb.Tokens:
    return pb.Tokens(
        ids=[token.id for token in tokens],
        logprobs=[token.logprob for token in tokens],
        texts=[token.text for token in tokens],
        is_special=[token.special for token in tokens],
    )


def _end(generation: pb.Generation, member: Member, reason: pb.FinishReason) -> None:
    output, member.ended = member.output, True
    text, count = (output.text(), output.generated_tokens) if output else ("", 0)
    ending = pb.GeneratedText(text=text, generated_tokens=count, finish_reason=reason, seed=member.seed)
    generation.generated_text.CopyFrom(ending)

"""The batches that a warmed shard keeps between the router's calls, and what each call does to them."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.errors import GenerationError, InvalidInputError
from jaxserve.frontends.tgi.options import TgiOptions
from jaxserve.runner.step import Runner
from jaxserve.shard import generate_pb2 as pb
from jaxserve.shard.requests import Member, Translator
from jaxserve.shard.rows import Rows, Run
from jaxserve.text.tokenizer import Tokenizer

type Shares = dict[Run, int]  # tokens in a step


class Batches:
    def __init__(
        self,
        runner: Runner,
        info: EngineInfo,
        tokenizer: Tokenizer,
        options: TgiOptions,
        adapters: Mapping[str, str],
        max_prefill_tokens: int,
    ) -> None:
        """`adapters` has the digest of each by its name."""
        self.info, self._budget = info, max_prefill_tokens
        self._rows = Rows(runner, info)
        self._translator = Translator(tokenizer, info, options, adapters, self._rows)
        self._batches: dict[int, list[Member]] = {}

    def prefill(self, call: pb.PrefillRequest) -> pb.PrefillResponse:
        began, merges = time.monotonic_ns(), call.HasField("cached_batch")
        with self._taken([call.cached_batch.id] if merges else []) as members:
            if not call.batch.requests:
                raise InvalidInputError("batch must have at least one request")
            shares = self._shares(members)
            chunks: dict[Run | None, int] = {}
            for message in call.batch.requests:
                members.append(member := self._translator.member(message))
                chunks[member.run] = message.chunk_len
            for run in self._runs(members):
                if run in chunks:
                    shares[run] = min(chunks[run] or run.prompt_left, run.prompt_left)
            name = call.cached_batch.id if merges else call.batch.id
            return pb.PrefillResponse(**self._step(name, members, shares, began, merged=merges))

    def decode(self, call: pb.DecodeRequest) -> pb.DecodeResponse:
        began, names = time.monotonic_ns(), [batch.id for batch in call.batches]
        with self._taken(names) as members:
            if not names:
                raise InvalidInputError("batches must have at least one entry")
            shares = self._shares(members)
            return pb.DecodeResponse(**self._step(names[0], members, shares, began, merged=len(names) > 1))

    def filter(self, name: int, request_ids: Sequence[int]) -> pb.CachedBatch | None:
        with self._taken([name]) as members:
            kept = set(request_ids)
            self._release([member for member in members if member.id not in kept])
            return self._keep(name, [member for member in members if member.id in kept])

    def clear(self, name: int | None) -> None:
        """The pages keep what they hold, since the router's prefix cache may offer them again."""
        for one in list(self._batches) if name is None else [name]:
            self._release(self._batches.pop(one, []))

    @contextlib.contextmanager
    def _taken(self, names: Sequence[int]) -> Iterator[list[Member]]:
        """These batches' members. If the call fails they are gone: the router fails them, but may not clear them."""
        members: list[Member] = []
        try:
            for name in names:
                if name not in self._batches:
                    checks.refuse("a batch's id", "that of a cached batch", name)
                members += self._batches.pop(name)
            yield members
        except Exception:
            self._release(members)
            raise

    def _runs(self, members: list[Member]) -> list[Run]:
        """Those of the next step. The others wait: for a row, an adapter's slot or the encoder's pages."""
        return self._rows.runnable(member.run for member in members if member.run and not member.ended)

    def _shares(self, members: list[Member]) -> Shares:
        """Each run gets a token, and prompts get the rest of the budget in turn."""
        runs = self._runs(members)
        shares, spare = dict.fromkeys(runs, 1), max(self._budget - len(runs), 0)
        for run in runs:
            if run.prompt_left > 1:
                shares[run] += (more := min(run.prompt_left - 1, spare))
                spare -= more
        return shares

    def _step(self, name: int, members: list[Member], shares: Shares, began: int, *, merged: bool) -> dict[str, Any]:
        live, prepared = [member for member in members if not member.ended], time.monotonic_ns()
        self._rows.step(list(shares), [(run, count) for run, count in shares.items() if not run.owed])
        ran = time.monotonic_ns()
        if live and all(member.error for member in live):  # so a status harms no other
            raise GenerationError(live[0].error)
        generations = [generation for member in live if (generation := self._translator.generation(member))]
        self._release([member for member in live if member.ended])
        batch, ended = self._keep(name, members), time.monotonic_ns()
        return {
            "generations": generations,
            "batch": batch,
            "concat_ns": prepared - began if merged else None,
            "forward_ns": ran - prepared,
            "decode_ns": ended - ran,
            "total_ns": ended - began,
        }

    def _keep(self, name: int, members: list[Member]) -> pb.CachedBatch | None:
        """Those that have ended stay listed until the router filters them out, unless all have."""
        if all(member.ended for member in members):
            return None
        self.clear(name)
        self._batches[name] = members
        return pb.CachedBatch(
            id=name,
            request_ids=[member.id for member in members],
            size=len(members),
            max_tokens=min(sum(member.blocks for member in members) * self.info.block_size, checks.INT32_MAX),
            current_tokens=sum(self._shares(members).values()),
        )

    def _release(self, members: list[Member]) -> None:
        self._rows.release(member.run for member in members if member.run)

"""Holds guided requests back while threads compile their grammars for the model's vocabulary."""

import contextlib
import functools
import itertools
import queue
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from jaxserve.config import EngineInfo
from jaxserve.engine.intake import require
from jaxserve.params import guide_field
from jaxserve.request import Event, Request
from jaxserve.runner.guides import MASK_THREADS, GuidedRequest
from jaxserve.text.grammar import CACHED_GRAMMARS, one_line
from jaxserve.text.tokenizer import Tokenizer

type Compiled = tuple[list[LLMatcher], int]  # equal matchers with locks of their own, and the words in a mask

_THREADS = 2
_COPY_SECONDS = 0.03  # of processor time, after which no further copy of a grammar is begun
_IDLE_SECONDS = 0.005  # that a step with nothing else to do waits for a grammar
# Sets of tokens that a mask can take whole. Beyond llguidance's own, short ones for the ends of bounded strings.
_SLICES = [r"[\x20\x0A\x0D\x09]+"] + [rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (3, 6, 10, 30, "")]


class Grammars:
    def __init__(self, tokenizer: Tokenizer | None, info: EngineInfo) -> None:
        self.held: dict[str, tuple[Request, Future[Compiled]]] = {}
        self._arrivals, self._done = itertools.count(), queue.SimpleQueue[tuple[int, str]]()
        threads = ThreadPoolExecutor(_THREADS, "jaxserve-grammar")
        # Takes a second, and holds the GIL meanwhile. So a server does it before it is ready.
        vocabulary = self.vocabulary = functools.cache(lambda: threads.submit(_vocabulary, tokenizer, info))
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(lambda text: threads.submit(_compile, vocabulary(), text))

    def hold(self, requests: Iterable[Request]) -> None:
        for request in requests:
            _, compiling = self.held[request.request_id] = request, self._compiled(request.grammar)
            entry = next(self._arrivals), request.request_id
            if compiling.done():  # it would keep a callback for as long as it is cached
                self._done.put(entry)
            else:
                compiling.add_done_callback(functools.partial(_tell, self._done, entry))

    def release(self, *, idle: bool) -> tuple[list[Request], list[Event]]:
        """The requests that can now run, and the last events of those that never will."""
        done: list[tuple[int, str]] = []
        with contextlib.suppress(queue.Empty):
            while True:
                done.append(self._done.get(idle and not done and bool(self.held), _IDLE_SECONDS))
        ready: list[Request] = []
        failed = []
        for arrival, name in sorted(done):
            if name not in self.held or not self.held[name][1].done():  # aborted, and perhaps its id is another's now
                continue
            request, compiling = self.held.pop(name)
            if error := compiling.exception():
                reason = f"{guide_field(request.params)} cannot be used: {one_line(str(error))}"
                failed.append(Event(name, None, "error", error=reason))
            else:
                matchers, words = compiling.result()
                values = {field.name: getattr(request, field.name) for field in fields(Request)}
                ready.append(GuidedRequest(**values, matcher=matchers[arrival % len(matchers)], mask_words=words))
        return ready, failed


def _tell(done: queue.SimpleQueue[tuple[int, str]], entry: tuple[int, str], compiled: object) -> None:
    done.put(entry)


def _vocabulary(tokenizer: Tokenizer | None, info: EngineInfo) -> LLTokenizer:
    tokenizer = require(tokenizer, "a grammar")
    size = max(info.vocab_size, int(tokenizer.known_ids[-1]) + 1)
    return LLTokenizer(tokenizer.definition(), n_vocab=size, eos_token=list(info.eos_token_ids), slices=_SLICES)


def _compile(vocabulary: Future[LLTokenizer], grammar: str) -> Compiled:
    """Once for each thread that makes masks, unless it is dear."""
    deadline = time.thread_time() + _COPY_SECONDS
    matchers = [_matcher(vocabulary.result(), grammar)]
    while len(matchers) < MASK_THREADS and time.thread_time() < deadline:
        matchers.append(_matcher(vocabulary.result(), grammar))
    return matchers, -(-vocabulary.result().vocab_size // 32)


def _matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # the first mask is often the dearest, and a row's copy keeps its work
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher

"""The queue against a sorted list."""

import random

from jaxserve import scheduler
from jaxserve.scheduler import queue
from jaxserve.scheduler.queue import Queue
from jaxserve.scheduler.state import Job


def job(arrival, draw):
    request = scheduler.Request(request_id=str(draw.random()), prompt_token_ids=[1])
    paused = draw.choice([None, None, 0, 16])
    return Job((draw.randrange(-2, 3), arrival), request, b"", frozenset(), 2, b"", num_cached_tokens=paused)


def test_it_stays_sorted_and_earlier_queues_stay_as_they_were(monkeypatch):
    monkeypatch.setattr(queue, "_SHORTEST", 2)
    monkeypatch.setattr(queue, "_LONGEST", 8)
    draw, waiting, listed, history = random.Random(0), Queue(), [], []
    for turn in range(600):
        most_gone, most_new = (2, 6) if turn % 200 < 80 else (6, 1)  # so that it fills up and runs empty
        count = min(draw.randrange(most_gone + 1), len(listed))
        gone = draw.choice([listed[:count], draw.sample(listed, count)])
        new = [job(10 * turn + place, draw) for place in range(draw.randrange(most_new + 1))]
        back = [one._replace(num_cached_tokens=1) for one in gone[: draw.randrange(2)]]
        waiting = waiting.changed(remove=gone, add=new + back)
        listed = sorted([one for one in listed if one not in gone] + new + back, key=lambda one: one.rank)
        history.append((waiting, listed))
        for one in gone[len(back) :]:
            assert one.request.request_id not in waiting and waiting.find(one.request.request_id) is None
    assert min(len(listed) for _, listed in history[100:]) == 0 and max(len(listed) for _, listed in history) > 100
    for waiting, listed in history:
        assert list(waiting) == listed == [waiting.find(one.request.request_id) for one in listed]
        assert (len(waiting), waiting.num_paused) == (len(listed), sum(j.num_cached_tokens is not None for j in listed))
        for runs in (waiting._jobs, waiting._ranks):
            assert len(runs) < 2 or all(2 <= len(run) <= 8 for run in runs)

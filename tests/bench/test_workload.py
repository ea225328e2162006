"""Options, prompts and arrival times."""

import math
from pathlib import Path

import numpy as np
import pytest

from jaxserve import InvalidInputError
from jaxserve.bench import workload
from jaxserve.bench.options import BenchOptions, LoadOptions

LIMITS = workload.Limits(vocab_size=50, max_model_len=100, max_num_seqs=8, kv_cache_tokens=320, block_size=16)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (path := tmp_path / "prompts.jsonl").write_bytes(content)
        return workload.file_samples(BenchOptions(dataset_path=path, **options))

    return read


def test_random_prompts_follow_the_seed_and_fill_the_range():
    def draw(seed):
        options = BenchOptions(input_len=20, output_len=4, random_range_ratio=0.25, num_prompts=200, seed=seed)
        return workload.random_samples(options, LIMITS)

    samples = draw(0)
    assert samples == draw(0) != draw(1)
    assert {len(sample.prompt) for sample in samples} == set(range(15, 26))
    assert {sample.output_len for sample in samples} == {3, 4, 5}
    assert {token for sample in samples for token in sample.prompt} == set(range(50))


def test_requests_that_would_be_cut_short_are_refused(read):
    assert len(workload.random_samples(BenchOptions(input_len=90, output_len=10), LIMITS)) == 1000
    with pytest.raises(InvalidInputError, match="max_model_len"):
        workload.random_samples(BenchOptions(input_len=90, output_len=11), LIMITS)
    with pytest.raises(InvalidInputError, match="line 2: 3 tokens of prompt and 98"):
        workload.check_fit(read(b'\n{"prompt": "abc"}', output_len=98), LIMITS, lambda text: list(text.encode()))
    with pytest.raises(InvalidInputError, match="line 1: each token id"):
        workload.check_fit(read(b'{"prompt_token_ids": [50]}', output_len=1), LIMITS)


def test_background_streams_leave_room_for_a_request():
    assert [one.output_len for one in workload.background_samples(2, 10, 40, 0, LIMITS)] == [90, 90]
    assert [one.output_len for one in workload.background_samples(4, 10, 65, 0, LIMITS)] == [38] * 4  # 3 pages each
    for count, prompt_len, named in ((8, 1, "max_num_seqs"), (4, 48, "no room")):
        with pytest.raises(InvalidInputError, match=named):
            workload.background_samples(count, prompt_len, 65, 0, LIMITS)


def test_arrival_times():
    assert workload.arrival_times(4, 4, math.inf, 0) == [0, 0.25, 0.5, 0.75]
    assert workload.arrival_times(3, math.inf, 1, 0) == [0, 0, 0]
    assert (
        workload.arrival_times(3, 1, 1, 0) == workload.arrival_times(3, 1, 1, 0) != workload.arrival_times(3, 1, 1, 1)
    )
    for burstiness, deviation in ((1, 0.1), (0.25, 0.2)):
        intervals = np.diff(workload.arrival_times(50_000, 10, burstiness, 0))
        assert (intervals.mean(), intervals.std()) == pytest.approx((0.1, deviation), rel=0.03)


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_a_file_as_users_save_it(read, caplog, mark, newline):
    lines = [
        '{"prompt": "é\u2028a\\n", "output_tokens": 3.0}',
        "",
        " ",
        '{"prompt_token_ids": [7], "prompt": null, "id": 1}',
    ]
    content = (mark + newline.join([*lines, "", ""])).encode()
    found = sorted((sample.name[-6:], sample.prompt, sample.output_len) for sample in read(content))
    assert found == [("line 1", "é\u2028a\n", 3), ("line 4", [7], 128)]
    assert "not used: 'id'" in caplog.text
    assert [sample.output_len for sample in read(content, output_len=9, num_prompts=1)] == [9]
    with pytest.raises(InvalidInputError, match="only 2"):
        read(content, num_prompts=3)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (b'{"prompt": "a"', "JSON object"),
        (b'["a"]', "JSON object"),
        (b'{"text": "a"}', "'text'"),
        (b'{"prompt": "a", "prompt_token_ids": [1]}', "either"),
        (b'{"prompt": ""}', "prompt"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt_token_ids": []}', "prompt_token_ids"),
        (b'{"prompt_token_ids": [-1]}', "prompt_token_ids"),
        (b'{"prompt": "a", "output_tokens": 1.5}', "output_tokens"),
    ],
)
def test_a_bad_line_is_named(read, line, named):
    with pytest.raises(InvalidInputError, match=f"line 3: .*{named}"):
        read(b'\xef\xbb\xbf{"prompt": "a"}\r\n\r\n' + line)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"num_prompts": 0}, "--num-prompts"),
        ({"random_range_ratio": math.nan}, "--random-range-ratio"),
        ({"dataset_path": Path("a"), "input_len": 5}, "--input-len"),
        ({"dataset_path": Path("a"), "output_json": Path("a")}, "overwrite"),
        ({"output_json": Path("no/such/folder.json")}, "--output-json"),
        ({"goodput": ["itl:5"]}, "ttft"),
        ({"goodput": ["ttft:soon"]}, "milliseconds"),
        ({"goodput": ["ttft:1", "ttft:2"]}, "two targets"),
        ({"request_rate": [1, 0]}, "--request-rate"),
        ({"request_rate": [1], "max_concurrency": [1]}, "either"),
        ({"burstiness": 2}, "--burstiness"),
        ({"background_input_len": 5}, "--background-streams"),
        ({"plot": Path("plot.txt")}, "suffix"),
        ({"model": "a"}, "--model needs --base-url"),
        ({"base_url": "localhost:8000"}, "--base-url must be like"),
        ({"base_url": "http://a:b@localhost"}, "--base-url must be like"),
        ({"base_url": "http://localhost", "grpc_port": 1}, "either --base-url"),
        ({"base_url": "http://localhost", "endpoint": "/generate"}, "--endpoint"),
        ({"base_url": "http://localhost", "extra_body": "[]"}, "--extra-body"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, named):
    with pytest.raises(InvalidInputError, match=named):
        LoadOptions(**options)

"""The sharded path on a real card, with a mesh of one."""

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.parallel import mesh as meshes
from tests.parallel.conftest import GREEDY, PROMPTS, ROOMY, logprobs_of
from tests.parallel.test_results import write_adapter


@pytest.mark.hopper
def test_kernels_adapters_and_a_draft_under_shard_map_stay_close_to_float32(folder, tmp_path):
    options = ROOMY | {"lora_modules": {"a": write_adapter(tmp_path, folder)}, "max_num_batched_tokens": 8}
    drafts, adapters = {"model": folder, "num_speculative_tokens": 2}, ["a", None, "a"]
    mesh = meshes.choose(EngineOptions(model="-"), always=True)
    with meshes.using(mesh), LLM(folder, **options | {"dtype": "bfloat16"}, speculative_config=drafts) as llm:
        llm._engine._runner.speculator.pace._costs[:] = 0  # these drafts cost as much as the model
        outputs = [result.outputs[0] for result in llm.generate(PROMPTS, GREEDY, adapter=adapters)]
        assert llm._engine.info.attention == "hopper"
    assert outputs[1].num_accepted_tokens > 0
    with LLM(folder, **options) as llm:
        texts = [prompt + output.token_ids for prompt, output in zip(PROMPTS, outputs, strict=True)]
        scored = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), adapter=adapters)
    for output, result in zip(outputs, scored, strict=True):
        expected = [entry[i].logprob for i, entry in zip(output.token_ids, result.prompt_logprobs[-16:], strict=True)]
        assert np.abs(np.subtract(logprobs_of(output), expected)).mean() < 0.1

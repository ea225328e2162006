"""The flags of `jaxserve serve` that concern the OpenAI routes alone."""

from dataclasses import dataclass
from typing import Any

import msgspec

from jaxserve import checks
from jaxserve.config import flag, option
from jaxserve.text.chat import check_variables
from jaxserve.text.reasoning import REASONING_PARSERS
from jaxserve.text.tool_calls import MARKERS


@dataclass(frozen=True, kw_only=True)
class OpenAIOptions:
    generation_config: str = option(
        "auto", "Where sampling defaults come from. auto: the model's generation_config.json; vllm: none; or a folder."
    )
    override_generation_config: str | None = option(None, "JSON: sampling defaults that replace that file's.")
    logprobs_mode: str = option("raw_logprobs", "raw_logprobs, or processed_logprobs: after penalties and filters.")
    return_tokens_as_token_ids: bool = option(False, "Write the tokens of logprobs as token_id:N.")
    enable_prompt_tokens_details: bool = option(False, "Report in usage how many prompt tokens were cached.")
    response_role: str = option("assistant", "The role of a chat's reply.")
    default_chat_template_kwargs: str | None = option(None, "JSON: variables for the chat template.")
    trust_request_chat_template: bool = option(False, "Let a request bring a chat template, which is a program.")
    enable_auto_tool_choice: bool = option(False, "Refuse to start unless the model's tool calls can be parsed.")
    tool_call_parser: str | None = option(None, "llama3_json, hermes or mistral. Default: as the chat template shows.")
    reasoning_parser: str | None = option(None, "deepseek_r1 or qwen3: splits <think> text out of a chat's reply.")
    allowed_lora_path: str | None = option(None, "A folder of adapters that /v1/load_lora_adapter may load from.")

    def __post_init__(self) -> None:
        checks.text("--generation-config", self.generation_config, 4096)
        checks.text("--response-role", self.response_role, 256)
        checks.one_of("--logprobs-mode", self.logprobs_mode, ("raw_logprobs", "processed_logprobs"))
        if self.tool_call_parser is not None:
            checks.one_of("--tool-call-parser", self.tool_call_parser, MARKERS)
        if self.reasoning_parser is not None:
            checks.one_of("--reasoning-parser", self.reasoning_parser, REASONING_PARSERS)
        self.json("override_generation_config")
        check_variables("--default-chat-template-kwargs", self.json("default_chat_template_kwargs"))

    def json(self, name: str) -> dict[str, Any]:
        return json_flag(name, getattr(self, name))


def json_flag(name: str, text: str | None) -> dict[str, Any]:
    try:
        return {} if text is None else msgspec.json.decode(text, type=dict)
    except (ValueError, RecursionError):
        checks.refuse(flag(name), "a JSON object", text)

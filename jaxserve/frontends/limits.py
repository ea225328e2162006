"""The limits that several protocols have."""

import sys

LONG = range(sys.maxsize)  # for `EngineClient.prepare`: the source of work that must leave the event loop
MAX_MESSAGES = 8192  # of a chat
MAX_DETOKENIZE_IDS = 1 << 18
MAX_REPEATED = 1 << 22  # a prompt's tokens and logprobs, as its outputs after the first repeat them

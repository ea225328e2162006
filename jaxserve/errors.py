"""The errors that callers can tell apart. Front ends map each to a status code of their own."""


class InvalidInputError(ValueError):
    """A prompt, parameter or option is wrong. The message names the field."""


class UnknownAdapterError(InvalidInputError):
    """No adapter has that name now. To a server, that is a thing not found."""


class CheckpointError(ValueError):
    """A model, tokenizer or adapter cannot be loaded. The message says what to do."""


class OverloadedError(RuntimeError):
    """A bounded queue or buffer is full. The same request may succeed later."""


class GenerationError(RuntimeError):
    """One request failed while it ran. Others are unharmed."""


class DeadEndError(GenerationError):
    """The request's own grammar or bans left it no token. To a server, that is bad input."""


class EngineAsleepError(RuntimeError):
    """The engine lacks its cache or its weights. The message names the call that gives them back."""


class EngineStoppedError(RuntimeError):
    """The engine was closed or has failed, and takes no more requests."""

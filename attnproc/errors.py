"""The package's exceptions."""


class BackendError(RuntimeError):
    """A backend does not support all arguments of a call. The message names the cause."""


class KernelError(BackendError):
    """A kernel could not be compiled or loaded. The dispatcher does not try it again."""


def summarize_error(error: BaseException, max_length: int = 400) -> str:
    """Return the message of `error` on one line, without its middle if it is longer than `max_length` characters."""
    text = " ".join(str(error).split())
    if len(text) > max_length:
        text = f"{text[: max_length // 2]} ... {text[-max_length // 2 :]}"
    return text if isinstance(error, KernelError) else f"{type(error).__name__}: {text}"

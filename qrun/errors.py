"""The exceptions that qrun raises."""


class QrunError(Exception):
    """An error for the user. The message is `cause`, then a line with the suggested fix, `remedy`."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}".rstrip()


class ModelError(QrunError):
    """The model is invalid, or uses a feature that qrun does not support."""


class InputError(QrunError):
    """A tensor, a tensor file or an option is invalid, or does not match the model."""


class KernelError(QrunError):
    """An operator's inputs or attributes are invalid. `Step` prefixes the message with the node's name."""

"""The errors of a start-up."""


class StartupError(Exception):
    """The server cannot start. The message is one line that names the cause and, where there is one, the fix."""


class DoesNotFit(StartupError):
    """A model is too large for a device's memory."""

    def __init__(self, device: str, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause}; {advice}" if advice else cause)
        self.device, self.cause = device, cause


class Unsuitable(Exception):
    """A runner would get the model wrong, or cannot run here. The message says why."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__

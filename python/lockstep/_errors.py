from typing import Any


class LockstepError(RuntimeError):
    """A failure, in the engine's own words."""

    exit_status = 1  # The one that a command should end with.


class RequestError(LockstepError):
    """One request failed. `results` has what all of the call's requests gave, error records too."""

    def __init__(self, message: str, index: int = 0, results: list[dict[str, Any]] | None = None) -> None:
        super().__init__(message)
        self.index = index
        self.results = results


class LockstepWarning(UserWarning):
    """A warning, in the engine's own words."""

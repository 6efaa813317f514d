"""Lockstep from Python: `pipeline(model, tp=2)(["Tell me about tides."])`."""

from lockstep._batch import run_batch
from lockstep._errors import LockstepError, LockstepWarning, RequestError
from lockstep._pipeline import Pipeline

__all__ = ["LockstepError", "LockstepWarning", "Pipeline", "RequestError", "pipeline", "run_batch"]

pipeline = Pipeline

"""Lockstep from Python: `pipeline(model, tp=2)(["Tell me about tides."])`."""

from lockstep._engine import LockstepError, LockstepWarning
from lockstep._pipeline import Pipeline

__all__ = ["LockstepError", "LockstepWarning", "Pipeline", "pipeline"]

pipeline = Pipeline

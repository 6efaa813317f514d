"""Runs a prompt template over a table's rows, and gives the same rows with the answers beside them."""

from lockstep.table._job import run

__all__ = ["run"]

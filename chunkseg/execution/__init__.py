"""Execution of work: chunks and their halos, executors, and the scheduling of subjects."""

"""The supervisor: one process on each node that starts, stops and restarts the job's workers."""

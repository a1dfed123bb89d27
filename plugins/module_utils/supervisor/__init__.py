"""The process that lives beside a job on each node, and stops and restarts it with the others."""

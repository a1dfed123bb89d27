"""Diagnose job logs: the root cause of a failure, and the network transport that NCCL used."""

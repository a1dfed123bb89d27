"""Reads job logs: why a job failed, and which network NCCL used."""

"""Errors, files, paths, processes, ports and the run model, for every other package."""

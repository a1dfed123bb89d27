"""Find Open MPI on a node."""

"""Starting processes on several nodes through Open MPI, with a key that is made for one run."""

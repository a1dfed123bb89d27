"""Read and validate users' variables and files."""

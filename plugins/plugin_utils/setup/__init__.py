"""Read a job's requirements and files, and plan the environment that a node builds."""

"""`launch_preload`: import modules once on a node, and fork the workers of every attempt from that process.

    supervisor -+- server --- monitor --- worker      one monitor and one worker for each client
                +- command.sh --- client              one client for each worker

The server lives as long as the run. A client takes the place of `python script.py` in command.sh: it sends its
arguments and environment to the server, and exits with its worker's exit code. If the server does not answer, the
client runs the command itself. They talk over inherited sockets, which no other process can connect to.

This package runs in the job's Python and is not for use by scripts. The supervisor's side is `supervisor/preload.py`.
"""

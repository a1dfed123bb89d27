---
argument_specs:
  main:
    short_description: Check the nodes, set them up, and run one job on all of them
    description: Times are in seconds. Relative controller paths start where the command was typed.
    options:
      train_workload:
        description: What to train when neither O(launch_script) nor O(launch_command) is set.
        type: str
        choices: [nanogpt, smoke]
        default: nanogpt
      launch_name:
        description: Names the run and its working folder. By default it is made from the job and the time.
        type: str
      launch_script:
        description: Your Python script, relative to the working folder or absolute on the nodes, or C(-m module).
        type: str
      launch_args:
        description: The script's arguments, as a list or as a string that is split as a shell would split it.
        type: raw
      launch_extra_args:
        description: More arguments, added after O(launch_args), so that the command line can add to a job file.
        type: raw
      launch_command:
        description: A shell line, run once per node with no launcher.
        type: str
      launch_task:
        description: A dstack task file on the controller, in place of O(launch_script) and O(launch_command).
        type: str
      launch_startup_order:
        description: Whether node 0's command is started before or after the others'.
        type: str
        choices: [any, master-first, workers-first]
        default: any
      launch_stop_criteria:
        description: With C(master-done), the job succeeds as soon as node 0's command does.
        type: str
        choices: [all-done, master-done]
        default: all-done
      launch_env:
        description: Environment variables for the job. They override C(muster_env) and Muster's own.
        type: dict
      muster_env:
        description: The site's environment variables for every job, for an inventory to set.
        type: dict
      launch_secrets:
        description: Names of variables for the job, taken from Ansible's variables or the controller's environment.
        type: list
        elements: str
        default: []
      launch_src:
        description: A controller folder to sync into the working folder, except what C(.gitignore) excludes.
        type: str
      launch_src_limit:
        description: The largest O(launch_src) that is accepted, in MB.
        type: float
        default: 500
      launch_data:
        description: >-
          Files or folders on the controller, each with its path in the working folder. They are sent once, and all
          runs share one read-only copy.
        type: dict
      launch_workdir:
        description: The working folder on the nodes. By default it is C(work/<launch_name>) in C(muster_home).
        type: str
      launch_venv:
        description: A Python environment that is already on the nodes. None is built then.
        type: str
      launch_image:
        description: >-
          A container image to run the job in, by its name in a registry or as a C(.sif) or C(.sqsh) file on the nodes.
          It needs C(python3) and C(bash).
        type: str
      launch_runtime:
        description: The container runtime. By default the first of these that works on the node.
        type: str
        choices: [docker, podman, apptainer, enroot]
      launch_runtime_args:
        description: More options for the runtime, or under Slurm for pyxis.
        type: raw
      launch_mounts:
        description: Files and folders of the nodes for the container, each as C(host), C(host:inside) or C(host:inside:ro).
        type: list
        elements: str
        default: []
      launch_launcher:
        description: The program that starts the workers. C(direct) starts one process per GPU by itself, and needs no torch.
        type: str
        choices: [torchrun, direct, accelerate, mpirun]
        default: torchrun
      launch_launcher_args:
        description: More arguments for the launcher, such as accelerate's C(--config_file).
        type: raw
      launch_preload:
        description: >-
          With the launcher C(direct), modules such as C(torch) that a node imports once, for all its workers and
          restarts.
        type: list
        elements: str
        default: []
      launch_nodes:
        description: The number of nodes that run the job. By default all.
        type: int
      launch_backend:
        description: How the job is started. With C(slurm), the play's one host is a login node.
        type: str
        choices: [ssh, slurm]
        default: ssh
      launch_gpus:
        description: The indices of the GPUs to use on each node. By default all are used.
        type: raw
      launch_allow_busy_gpus:
        description: Start even if another process holds a GPU, or a benchmark is running.
        type: bool
        default: false
      launch_nproc_per_node:
        description: Workers on each node. By default one per GPU, or one where there is none.
        type: int
      launch_port:
        description: The rendezvous port on node 0 (C(MASTER_PORT)). By default a free one is chosen.
        type: int
      launch_preflight:
        description: Run the quick checks before the start.
        type: bool
        default: true
      launch_prepare:
        description: A shell line, run once per node before the start, with the job's folder and environment.
        type: str
      launch_prepare_once:
        description: A shell line that node 0 alone runs before any worker starts, such as one that fills a shared cache.
        type: str
      launch_start_timeout:
        description: How long a prepared node waits for the others. It is renewed while the controller is attached.
        type: float
        default: 120
      launch_detach:
        description: Return once the job runs.
        type: bool
        default: false
      launch_replace:
        description: Stop a live run of this name first. It saves as it does for C(stop).
        type: bool
        default: false
      launch_after:
        description: The name of another run. The job waits on the nodes until that run has ended, in any state.
        type: str
      launch_notify_url:
        description: A webhook that gets a POST of JSON at each restart and at the end. It is treated as a secret.
        type: str
      launch_on_end:
        description: A shell line that node 0 runs at the end, with C(MUSTER_STATE) and C(MUSTER_CAUSE).
        type: str
      launch_require_rdma:
        description: Stop a job whose NCCL chose sockets. By default on for two or more nodes that all have an RDMA fabric.
        type: bool
      launch_grace:
        description: The time from SIGTERM to SIGKILL after a failure.
        type: float
        default: 15
      launch_save_grace:
        description: The time from SIGTERM to SIGKILL after C(stop) or the time limit.
        type: float
        default: 300
      launch_peer_timeout:
        description: How long a node may send no heartbeat before it counts as lost.
        type: float
        default: 120
      launch_time_limit:
        description: Stop the job this long after its first start. Off by default.
        type: float
      launch_hang_timeout:
        description: Fail the job when no node has printed or saved anything for this long. Off by default.
        type: float
      launch_watch:
        description: Read each rank's progress and each GPU's use while the job runs.
        type: bool
        default: true
      launch_stall_timeout:
        description: Fail the job when ranks have waited this long in one collective. By default Muster only warns.
        type: float
      launch_idle_timeout:
        description: Stop the job when one of its GPUs has been idle for this long. Off by default.
        type: float
      launch_idle_percent:
        description: The use below which O(launch_idle_timeout) counts a GPU as idle.
        type: float
        default: 5
      launch_metrics:
        description: Patterns that read metrics from the job's output. By default the common forms are read.
        type: raw
      launch_max_restarts:
        description: How many times the whole job may restart after a failure.
        type: int
        default: 0
      launch_spares:
        description: How many of the last nodes are kept as spares, to replace nodes that are lost or faulty.
        type: int
        default: 0
      launch_checkpoint_dir:
        description: The folder in which the job saves, relative to the working folder.
        type: str
      launch_resume_args:
        description: Arguments that are added when there is a save to resume from. C({checkpoint}) stands for its path.
        type: raw
      launch_checkpoint_marker:
        description: The name or pattern of the file that a save writes last. By default it follows from the save's layout.
        type: str
      launch_checkpoint_gather:
        description: Give every node all shards before a restart. Set it to false if each rank loads only its own.
        type: bool
        default: true
      launch_fresh:
        description: Set the name's saves aside and start from zero.
        type: bool
        default: false
      launch_replicate:
        description: Copy the newest save to two other nodes while the job runs.
        type: bool
        default: true
      launch_sf_tensor:
        description: Let a script that imports C(sf_tensor) run on Muster's own library.
        type: bool
        default: false
      launch_log_limit:
        description: The most output that a node keeps for one name, in MB. The oldest is deleted first.
        type: float
        default: 256
      launch_slurm_partition:
        description: The Slurm partition. By default the inventory's, or else Slurm's default one.
        type: str
      launch_slurm_account:
        description: The account that Slurm charges.
        type: str
      launch_slurm_gpus:
        description: GPUs on each node, as C(8) or C(h100:8). By default all.
        type: str
      launch_slurm_cpus:
        description: CPUs on each node. By default the same share of them as of its GPUs, or without GPUs 8 for each worker.
        type: int
      launch_slurm_memory:
        description: Memory on each node, such as C(96G). By default nine tenths of the job's share of the node.
        type: str
      launch_slurm_requeues:
        description: How many times Slurm's job may be requeued, after preemption, a failed node or the end of its time.
        type: int
        default: 5
      launch_slurm_image:
        description: Another name for O(launch_image).
        type: str
      launch_slurm_options:
        description: More sbatch options, such as C(--qos=high).
        type: raw

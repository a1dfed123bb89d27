"""Diagnosis rules for errors in the job itself: its code, arguments, packages and checkpoints."""

from __future__ import annotations

from .rules import Priority, Rule

# An `unknown` failure with this message gets the advice below. The message says how the process died, and not why.
ABORT_AT_EXIT = "terminate called without an active exception"
ABORT_AT_EXIT_ADVICE = (
    "This usually means that a thread was still running in C++ code when the process exited. If the log shows that "
    "training had finished, its results are probably intact. End the script with "
    "torch.distributed.destroy_process_group(), and close data loaders and streams before that."
)

RULES = (
    Rule(
        "duplicate_gpu",
        Priority.CAUSE,
        "none",
        "Ranks and GPUs do not pair up. Start no more processes than the node has GPUs (launch_nproc_per_node), and "
        "have each call torch.cuda.set_device with its LOCAL_RANK.",
        patterns=r"""
            Duplicate GPU detected
            Multiple Ranks are using the same GPU
            Multiple ranks detected using the same GPU
            invalid device ordinal
            cudaErrorInvalidDevice\b
            hipErrorInvalidDevice\b
        """,
        exceptions=r"""
            device >= 0 && device < num_gpus
            Invalid device id
            device_id cuda:\d+ is out of range
        """,
    ),
    Rule(
        "missing_rank_env",
        Priority.CAUSE,
        "none",
        "The script needs the variables that a launcher sets, such as RANK. Start it with launch_script, or call "
        "torchrun in launch_command.",
        patterns=r"environment variable \w+ expected, but not set",
        exceptions=r"KeyError: b?['\"](?-i:(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT))['\"]",
    ),
    Rule(
        "split_world",
        Priority.CAUSE,
        "none",
        "The launcher did not join the nodes into one job, so each would have trained alone. Check "
        "launch_launcher_args, and the distributed_type of an accelerate config file.",
        patterns=r"This worker was started in a world of",
    ),
    Rule(
        "missing_module",
        Priority.CAUSE,
        "none",
        "A package, library or program is missing on this node, or has the wrong version. Add it to venv_packages or "
        "venv_requirements; if it is your own code, check launch_src.",
        patterns=r"""
            : No module named (?<=[\dn]: no module named )[\w.]+$
            Error while finding module specification for
            error while loading shared libraries
            Unable to load NCCL library
            execve\(\): .*No such file or directory
            torchrun: (command )?not found
            torchrun: No such file or directory
            python: ((command )?not found|No such file or directory)
            python3: ((command )?not found|No such file or directory)
            accelerate: (command )?not found
            deepspeed: (command )?not found
            mpirun: (command )?not found
        """,
        exceptions=r"""
            ModuleNotFoundError
            ImportError
            PackageNotFoundError
            DistributionNotFound
            cannot open shared object file
        """,
        hints=r"""
            : command not found$
            : not found$
        """,
        explains=r"code:? 127",
    ),
    Rule(
        "wrong_build",
        Priority.CAUSE,
        "none",
        "PyTorch, NCCL or an extension was not built for these GPUs, or differs between nodes. Install one CUDA build "
        "that supports them on every node, with venv_packages.",
        patterns=r"""
            no kernel image is available for execution
            was given GPUs that torch \S+ cannot use\. Install
            Mismatched NCCL version detected
            NCCL version mismatch with remote peer
            hipErrorNoBinaryForGpu
            HIP error: invalid device function
            HSA_STATUS_ERROR_INVALID_ISA
            rocBLAS error: Cannot read .*TensileLibrary
        """,
        exceptions=r"""
            Torch not compiled with CUDA enabled
            Distributed package doesn't have NCCL built in
            has no attribute '_cuda_setDevice'
        """,
    ),
    Rule(
        "script_not_found",
        Priority.CAUSE,
        "none",
        "Python cannot open the script. Check launch_script, which is relative to the working folder, and launch_src.",
        patterns=r"""
            : can't open file '.*\[Errno
            can't find '__main__' module in
        """,
    ),
    Rule(
        "bad_arguments",
        Priority.CAUSE,
        "none",
        "The script or its launcher refused its arguments. Correct launch_args or launch_resume_args.",
        patterns=r"""
            : error: (unrecognized arguments|the following arguments are required|ambiguous option)
            : error: (argument \S+: |one of the arguments)
            Error: No such option
            Error: Missing (option|argument) '
            Error: Got unexpected extra argument
            FATAL Flags parsing error
        """,
        exceptions=r"Some specified arguments are not used by the HfArgumentParser",
    ),
    Rule(
        "syntax_error",
        Priority.CAUSE,
        "none",
        "Python cannot parse a file. Correct it, or choose the Python that it was written for with venv_python.",
        exceptions=r"""
            SyntaxError(?<!\wSyntaxError): (?!not a \w+ file|broken PNG)(?!(?s:.*)(in literal_eval|"<string>"))
            IndentationError:
            TabError:
        """,
    ),
    Rule(
        "bad_checkpoint",
        Priority.CAUSE,
        "retry",
        "A checkpoint cannot be loaded: it is cut short, damaged or incomplete. Resume from an earlier one, and save "
        "to a temporary name that is renamed when complete.",
        exceptions=r"""
            PytorchStreamReader failed
            UnpicklingError: (?!Weights only load failed)
            unexpected EOF, expected \d+ more bytes
            Invalid magic number; corrupt file
            storage has wrong (byte )?size
            Error while deserializing header
            EOFError(?s:.*)torch/(serialization|_weights_only_unpickler).py
            EOFError: Ran out of input(?!(?s:.*)multiprocessing)
            Invalid argument(?s:.*)torch/serialization.py
            No such file or directory.*(\.distcp|/\.metadata|-of-\d+\.(safetensors|bin)|_(model|optim)_states\.pt)
            No such file or directory(?=.*(rank|shard)).*(ckpt|checkpoint|model|optim)(?s:.*)torch/serialization.py
            Unable to load weights from pytorch checkpoint
            Can't find a valid checkpoint at
        """,
    ),
    Rule(
        "device_assert",
        Priority.CAUSE,
        "retry",
        "A GPU kernel failed an assertion, most often on a token or label that is out of range. Set "
        "CUDA_LAUNCH_BLOCKING=1 in launch_env to find the line.",
        patterns=r"""
            device-side assert triggered
            ], thread: \[[\d,]+\] Assertion .* failed
            Device-side assertion .* failed
        """,
    ),
    Rule(
        "cuda_fault",
        Priority.CAUSE,
        "retry",
        "A GPU kernel crashed. Set CUDA_LAUNCH_BLOCKING=1 in launch_env to find it. If it is always the same GPU, "
        "suspect the hardware and run the health playbook.",
        patterns=r"""
            an illegal memory access was encountered
            an illegal instruction was encountered
            unspecified launch failure
            CUDA error: (misaligned address|unknown error|the launch timed out)
            NVRM: Xid \([^)]*\): (13|31|43|109),
            CUDA_ERROR_(ILLEGAL_(ADDRESS|INSTRUCTION)|LAUNCH_FAILED|MISALIGNED_ADDRESS)
            Memory access fault by GPU
            HSA_STATUS_ERROR_(EXCEPTION|MEMORY_(APERTURE_VIOLATION|FAULT)|ILLEGAL_INSTRUCTION)
            hipError(IllegalAddress|LaunchFailure)
            amdgpu.*page fault \(src_id
        """,
    ),
    Rule(
        "collective_mismatch",
        Priority.CAUSE,
        "retry",
        "Ranks made different collective calls, or passed tensors of different sizes. Set "
        "TORCH_DISTRIBUTED_DEBUG=DETAIL in launch_env to see which.",
        patterns=r"""
            Detected mismatch between collectives on ranks
            Mismatched collective detected
            collective mismatch error
            op.preamble.length <= op.nbytes
            Received data size doesn't match expected size
            Message truncated ?: receiv\w+ \d+ bytes instead of
            DDP expects same model across all ranks
            appears not to match (sizes|strides) of the same param in process
            disagreement (on list \w+ )?between rank ?0 and rank
        """,
        exceptions=r"""
            Forward order differs across ranks
            Cannot apply desired operation due to shape mismatches
            Mismatched \w+ (tensor shapes|operations)
            sync_global_devices name mismatch
        """,
    ),
    Rule(
        "diverged",
        Priority.CAUSE,
        "retry",
        "The loss or the gradients became NaN or infinite. Resume from a save before that step with a lower learning "
        "rate, gradient clipping or bf16, and check the data there. If it is always one rank, run the health playbook.",
        patterns=r"""
            Loss is -?(nan|inf), stopping training
            Current loss scale already at minimum
            Minimum loss scale reached
            Training has diverged
            Model diverged with loss
            Loss became infinite or NaN
        """,
        exceptions=r"""
            loss (value )?(is|was|became|has become|contains|=|:) ?-?(nan|inf|infinite|not finite|non-finite)\b
            nan (or inf )?(values? )?(detected |found |encountered )?(in )?(the )?(training )?loss
            non-finite loss
            found (NaN|Inf) in (local|global) (grad norm|forward loss)
            gradients are Nan/Inf
            for gradients from `parameters` is non-finite
            returned nan values in its \d+th output
        """,
    ),
    Rule(
        "user_exception",
        Priority.CAUSE,
        "retry",
        "The job's code raised an exception. Its traceback is in this node's log.",
    ),
    Rule(
        "unknown",
        Priority.UNEXPLAINED,
        "retry",
        "The job failed in a way that Muster does not recognise. Read this node's log from the end.",
        # These say that something failed and leave the reason to another line.
        patterns=r"""
            NCCL error( in)?:
            ncclSystemError
            unhandled system error
            ncclInternalError
            ncclUnhandledCudaError
            ncclInvalidUsage
            Test NCCL failure
            application called MPI_Abort
            MPI_ABORT was invoked on rank
            NCCL operation nccl\w+\(.* failed
            NCCL WARN Cuda failure
            terminate called (after|without)
            Fatal Python error:
        """,
        exceptions=r"""
            DistBackendError
            NCCL Error \d
            DataLoader worker \(pid.*exited unexpectedly
        """,
    ),
    Rule("none", Priority.HEALTHY, "retry", "The log shows no failure."),
)

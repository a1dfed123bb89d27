---
launch_name: kept
launch_command: mkdir -p out; echo "resume=$MUSTER_RESUME $NOTE $*"; echo "step of $MUSTER_NODE" >>out/model
launch_args: [--lr, "0.1"]
launch_resume_args: [--resume]
launch_env: {NOTE: hello}
launch_checkpoint_dir: out
launch_max_restarts: 1
launch_src: source
launch_venv: /usr
launch_prepare: "true"
muster_home: /home/trainer/.muster

---
# ansible-playbook playbooks/train.yml -i inventories/cloud -e @examples/lightning/job.yml
launch_name: lightning
launch_src: examples/lightning
launch_script: train.py
launch_args: [--epochs=10]
launch_checkpoint_dir: lightning_logs
# Each start gets a new lightning_logs/version_N, and Lightning does not look for checkpoints in the earlier ones.
launch_resume_args: ["--resume-from={checkpoint}"]
launch_max_restarts: 2
venv_packages: [torch==2.13.0, numpy, lightning==2.6.6]

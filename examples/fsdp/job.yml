---
# ansible-playbook playbooks/train.yml -i inventories/cloud -e @examples/fsdp/job.yml
launch_name: fsdp
launch_src: examples/fsdp
launch_script: train.py
launch_args: [--steps=200, --save-every=100]
launch_checkpoint_dir: checkpoints
launch_resume_args: [--resume]
launch_max_restarts: 2
venv_packages: [torch==2.13.0, numpy]

---
# ansible-playbook playbooks/train.yml -i inventories/cloud -e @examples/ddp/job.yml
launch_name: ddp
launch_src: examples/ddp
launch_script: train.py
launch_args: [--epochs=10]
launch_checkpoint_dir: checkpoints
launch_resume_args: [--resume]
launch_max_restarts: 2
venv_packages: [torch==2.13.0, numpy]

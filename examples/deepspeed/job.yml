---
# ansible-playbook playbooks/train.yml -i inventories/cloud -e @examples/deepspeed/job.yml
launch_name: deepspeed
launch_src: examples/deepspeed
launch_script: train.py
launch_args: [--steps=200, --save-every=100]
launch_checkpoint_dir: checkpoints
launch_resume_args: ["--resume-from={checkpoint}"]
launch_max_restarts: 2
venv_packages: [torch==2.13.0, numpy, deepspeed==0.20.3]

---
# ansible-playbook playbooks/train.yml -i inventories/cloud -e @examples/trainer/job.yml
launch_name: trainer
launch_src: examples/trainer
launch_script: train.py
launch_args:
  - --output_dir=checkpoints
  - --max_steps=200
  - --learning_rate=3e-3
  - --per_device_train_batch_size=32
  - --logging_steps=10
  - --save_steps=100
  - --save_total_limit=2
  - --ddp_find_unused_parameters=false
  - --disable_tqdm=true
launch_checkpoint_dir: checkpoints
launch_resume_args: [--resume]
launch_max_restarts: 2
venv_packages: [torch==2.13.0, numpy, transformers==5.27.1, accelerate==1.16.0]

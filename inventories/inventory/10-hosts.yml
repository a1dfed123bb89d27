---
# Stands for an inventory that you already have: a static file, Terraform's or aws_ec2.
workers:
  hosts:
    gpu-1.example.com:
    gpu-2.example.com:
  vars:
    ansible_user: ubuntu
storage:
  hosts:
    nfs.example.com:

# Two processes on the CPU. Without MPI, only MULTI_GPU makes accelerate start more than one.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
use_cpu: false
num_processes: 2
gpu_ids: "-1,-1"  # Hides any GPU.

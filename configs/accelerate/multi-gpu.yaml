# One machine with eight GPUs. For another number, add --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
use_cpu: false
num_processes: 8

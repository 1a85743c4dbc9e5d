# Two machines with eight GPUs each. On each, add --machine_rank and the first one's --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
use_cpu: false
num_machines: 2
num_processes: 16
main_process_port: 29500
same_network: true

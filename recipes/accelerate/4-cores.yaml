compute_environment: LOCAL_MACHINE
distributed_type: MULTI_NEURON
num_machines: 1
num_processes: 4

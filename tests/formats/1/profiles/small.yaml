gpus: 0
env: {OMP_NUM_THREADS: 1}

# cluster=slurm: a job array. Change a key as in cluster.partition=gpu. But for `tasks` and `logs`,
# these are submitit's options, and hydra.launcher.KEY names them too.
launcher: slurm
partition: null
account: null
qos: null
constraint: null
gpus_per_node: null       # 0 or 1; null is 1 if the partition has GPUs and the job can use one
gres: null                # such as gpu:h100:1
cpus_per_task: 8          # Parquet is decoded on these. On small nodes this default shrinks,
mem_gb: 16                # and so does this one
timeout_min: 60           # for a task, not for the sweep
max_num_timeout: 3        # how often a task that runs out of time is requeued
signal_delay_s: 20        # how long before its time is up
array_parallelism: 256    # the most tasks that run at once
setup: []                 # shell commands to run first, such as `module load cuda`
additional_parameters: {} # other options of sbatch, such as {mail-type: FAIL}
tasks: null               # the array's size, up to 1,000; null gives each about 30 s of work
logs: null                # a folder that the nodes share; null is .slurm in the results folder
ranks: null               # processes that share each source, on any nodes. Each gets the resources above
rank_timeout_s: 120       # after which a rank that is silent, or reads nothing, ends the job

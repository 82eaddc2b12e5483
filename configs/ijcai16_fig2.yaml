# The gap between true and empirical risk, under four penalties.
experiment: penalties
repeats: 50
tasks: [2, 5, 10, 15, 20] # with fixed_rows each
fixed_rows: 10
rows: [5, 10, 20, 30, 40] # in each of fixed_tasks
fixed_tasks: 5
test_rows: 100 # per task
noise: 0.1
lengthscale: 0.1
lambda_s: 1.0e-3
lambda_p: 1.0e-3 # the central penalty gets this times the number of tasks

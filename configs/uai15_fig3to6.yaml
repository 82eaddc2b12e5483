# CDM and Offset against the target alone, under four changes of the function.
experiment: model_shifts
repeats: 20
labels: [5, 10, 15, 20]
source_rows: 100
test_rows: 100
noise: 0.1
lengthscale: 0.5 # this and the ridge: figure 3 only
ridge: 0.01

# Transfer with cosine series. The source has the square of the target's rows, and a function of norm 1.
experiment: series_rates
repeats: 100
target_rows: [15, 20, 25, 30, 35, 40, 45, 50]
source_smoothness: 1.0
offset_smoothness: [1.25, 1.75, 2.25]
offset_norm: 0.5
terms: 500
noise: 0.1

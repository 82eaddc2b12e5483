# Exam scores in 139 schools, with each school's pupils split at random.
experiment: school
repeats: 10
train_share: 0.75

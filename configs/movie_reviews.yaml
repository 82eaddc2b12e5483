# The papers' form of input, at their 100,395 columns: a critic is a city, a review a day's posts, a rating its AQI.
experiment: joint_cities
repeats: 6
data:
  name: movie_reviews
days: 62
labels: [10, 40]
cities: [Berardinelli, Renshaw, Rhodes, Schwartz]
source: Rhodes
target: Berardinelli

# The papers' form of input, at their 100,395 columns: a critic is a city, a review a day's posts, a rating its AQI.
experiment: joint_cities
repeats: 5
data:
  name: movie_reviews
days: 150
labels: [20, 100]
cities: [Berardinelli, Renshaw, Rhodes, Schwartz]
source: Rhodes
target: Berardinelli

# Near, far and several source cities. Weather stands in for Weibo posts.
experiment: near_and_far
repeats: 20
data:
  name: five_cities
days: 31
labels: [2, 5, 10, 15, 20]
target: Shenyang
sources: [Beijing, Shanghai, Guangzhou] # nearest first

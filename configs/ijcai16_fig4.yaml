# Four cities jointly and apart, and transfer between the two that lie closest. Weather stands in for Weibo posts.
experiment: joint_cities
repeats: 20
data:
  name: five_cities
days: 31
labels: [5, 10, 20]
cities: [Beijing, Shenyang, Shanghai, Guangzhou]
source: Beijing
target: Shenyang

# Near, far and several source stations in Beijing. Weather stands in for Weibo posts.
experiment: near_and_far
repeats: 20
data:
  name: beijing_sites
days: 31
labels: [2, 5, 10, 15, 20]
target: Dongsi
sources: [Nongzhanguan, Gucheng, Huairou] # nearest first

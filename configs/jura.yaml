# Cadmium at the 100 validation sites. The split is the published one, and nothing is random.
experiment: jura
repeats: 1
known: [Ni, Zn]

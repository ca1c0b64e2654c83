# A generator learns ten classes, forgets the tiger (88) and learns the sunflower (82). The others:
# apple, castle, cloud, lion, maple tree, motorcycle, mountain, orange and whale.
kind: generator
data:
  name: cifar100
protocol:
  sequence: [learn 0 17 23 43 47 48 49 53 88 95, forget 88, learn 82]
judge:
  samples: 2000

# Start from two digits, learn the other eight one at a time, and forget three in between.
kind: generator
data:
  name: mnist
protocol:
  joint: true
  sequence:
    [learn 0 1, learn 2, learn 3, forget 0, learn 4, learn 5, forget 3,
     learn 6, learn 7, forget 6, learn 8, learn 9]

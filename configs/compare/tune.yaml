# Hyperparameter search for each method that has its own setting, on held-out images of the first
# three tasks. The first value is the published one. Combine with cifar100/small.
data:
  validation: 0.2
protocol:
  classes: 14
sweep:
  - {method: [svcil_paper], loss.kd: [0.7, 2.1, 6.3]}
  - {method: [icarl], loss.kd: [1, 3, 9]}
  - {method: [lwf], loss.kd: [3, 1, 9]}
  - {method: [ewc], ewc.weight: [1000, 100, 10000]}
  - {method: [podnet], podnet.spatial: [5, 1.5, 0.5]}
  - {method: [pass], loss.kd: [10], protoaug.weight: [10]}
  - {method: [pass], loss.kd: [1, 0.2], protoaug.weight: [1]}
  - {method: [teen], teen.shift: [0.1, 0.03, 0.3]}
  - {method: [fecam], fecam.shrinkage: [1, 0.3, 3]}

# The settings of cifar100.sh, applied over cifar100/t5 and recipe/paper.
svm: {backend: cuml}
sweep:
  protocol.increment: [10, 5]
  method: [svcil_paper, svcil]

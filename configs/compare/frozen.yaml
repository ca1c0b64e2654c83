# The methods that support a frozen backbone. Combine with cifar100/pretrained.
sweep:
  method: [svcil, svcil_paper, simplecil, teen, fecam, ranpac]

# Your own images, one class at a time, on a frozen backbone: svcil --config folder --data.name PATH
data:
  name: photos
protocol:
  base: 2
  increment: 1
backbone:
  name: facebook/dinov2-small

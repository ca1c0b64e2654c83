# 10 tasks of 20 classes, on a frozen backbone.
data:
  name: imagenet_r
protocol:
  base: 20
  increment: 20
backbone:
  name: facebook/dinov2-small

# 50 classes, then 5 tasks of 10, on a frozen backbone with no memory cap.
# About 20 minutes on two cores, nearly all of it in the backbone.
data:
  name: cifar100
protocol:
  base: 50
  increment: 10
backbone:
  name: facebook/dinov2-small
  image_size: 112

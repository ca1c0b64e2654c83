# Classes 0 to 59, then 8 tasks of 5 classes with 5 images each, on a frozen backbone. For a CPU.
data:
  name: cifar100
protocol:
  order: natural
  base: 60
  increment: 5
  shots: 5
backbone:
  name: facebook/dinov2-small
  image_size: 112

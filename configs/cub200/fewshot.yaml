# Classes 0 to 99, then 10 tasks of 10 classes with 5 images each, on a frozen ResNet-18.
# For the published images, add --data.train_index PATH/index_list/cub200.
data:
  name: cub200
protocol:
  order: natural
  base: 100
  increment: 10
  shots: 5
backbone:
  name: timm/resnet18.a1_in1k
